"""The DumpData protobuf schema, declared here so that no protoc output ties us to one runtime."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "gpudebug.dump"

# Field -> (number, type); `*` marks a repeated one. Enums travel as int32, and are declared so.
_MESSAGES = {
    "Shape": {"dim": (1, "*uint64")},
    "DimRange": {"dim_start": (1, "uint64"), "dim_end": (2, "uint64")},
    "OriginalOp": {
        "name": (1, "string"),
        "output_index": (2, "uint32"),
        "data_type": (3, "int32"),
        "format": (4, "int32"),
    },
    "OpOutput": {
        "data_type": (1, "int32"),
        "format": (2, "int32"),
        "shape": (3, "Shape"),
        "original_op": (4, "OriginalOp"),
        "data": (5, "bytes"),
        "size": (6, "uint64"),
        "original_shape": (7, "Shape"),
        "sub_format": (8, "int32"),
        "address": (9, "uint64"),
        "dim_range": (10, "*DimRange"),
        "offset": (11, "uint64"),
        "arg_index": (12, "uint32"),
    },
    "OpInput": {
        "data_type": (1, "int32"),
        "format": (2, "int32"),
        "shape": (3, "Shape"),
        "data": (4, "bytes"),
        "size": (5, "uint64"),
        "original_shape": (6, "Shape"),
        "sub_format": (7, "int32"),
        "address": (8, "uint64"),
        "offset": (9, "uint64"),
        "arg_index": (10, "uint32"),
        "input_type": (11, "uint32"),
    },
    "OpBuffer": {"buffer_type": (1, "int32"), "data": (2, "bytes"), "size": (3, "uint64")},
    "Workspace": {
        "type": (1, "int32"),
        "data": (2, "bytes"),
        "size": (3, "uint64"),
        "arg_index": (4, "uint32"),
    },
    "OpAttr": {"name": (1, "string"), "value": (2, "string")},
    "DumpData": {
        "version": (1, "string"),
        "dump_time": (2, "uint64"),
        "output": (3, "*OpOutput"),
        "input": (4, "*OpInput"),
        "buffer": (5, "*OpBuffer"),
        "op_name": (6, "string"),
        "attr": (7, "*OpAttr"),
        "space": (8, "*Workspace"),
        "dfx_message": (9, "string"),
    },
}


def _message_class(name: str) -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="dump.proto", package=_PACKAGE, syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, spelling) in fields.items():
            kind = spelling.removeprefix("*")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


DumpData = _message_class("DumpData")
