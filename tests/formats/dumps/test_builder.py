import ctypes
import random
import struct
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpudebug import DumpAssembler, DumpDataBuilder
from gpudebug.errors import FormatError, StorageError, UsageError
from gpudebug.formats.dumps import encode_header
from tests.support.dumps import container, field, header, tensor

X = np.arange(12, dtype=np.float32).reshape(3, 4)
Y = np.array([1, -2, 3], np.int64)
Z = np.array(0.5, np.float16)
DUMP = container("Default/Add-op1", [X, Y], [Z])
PETABYTE = tensor(X, shape=(1 << 48,), size=1 << 50, data=b"")


@pytest.fixture(params=["memory", "disk"])
def builder(request, tmp_path):
    return DumpDataBuilder("Add.op1", tmp_path / "merged" if request.param == "disk" else None)


def assert_whole(dump):
    assert dump.header.op_name == "Default/Add-op1"
    for found, expected in zip(dump.inputs + dump.outputs, [X, Y, Z], strict=True):
        assert_array_equal(found, expected, strict=True)


def test_a_chunk_may_end_at_any_byte():
    for cut in range(len(DUMP) + 1):
        builder = DumpDataBuilder()
        assert builder.add(DUMP[:cut]) is None
        assert_whole(builder.add(DUMP[cut:], offset=-1, last=True))


def test_one_byte_at_a_time_from_a_reused_buffer(builder):
    buffer = bytearray(1)
    for buffer[0] in DUMP:
        builder.add(buffer)
    assert_whole(builder.add(b"", last=True))
    assert_whole(builder.result())


@given(st.sets(st.integers(1, len(DUMP) - 1), max_size=12), st.randoms(), st.booleans())
def test_chunks_with_offsets_come_in_any_order(tmp_path, cuts, rng, on_disk):
    spans = list(pairwise([0, *sorted(cuts), len(DUMP)]))
    rng.shuffle(spans)
    builder = DumpDataBuilder("op", tmp_path / "merged" if on_disk else None)
    for start, end in spans:
        builder.add(DUMP[start:end], offset=start, last=(start, end) == spans[-1])
    assert_whole(builder.result())
    assert not on_disk or (tmp_path / "merged").read_bytes() == DUMP


def test_payloads_follow_as_inputs_outputs_buffers_workspaces():
    extra = field(8, field(3, 2)) + field(5, field(3, 3)) + field(77, "a field from the future")
    dump = DumpDataBuilder().add(container("op", [Y], [X], extra) + b"bufws", last=True)
    assert [(t.io, t.slot) for t in dump.tensors] == [
        *[("input", 0), ("output", 0), ("buffer", 0), ("workspace", 0)]
    ]
    assert [t.array.tobytes() for t in dump.tensors] == [Y.tobytes(), X.tobytes(), b"buf", b"ws"]


@pytest.mark.parametrize(
    "dtype", ["f4", ">f8", "c8", "?", np.longdouble, ml_dtypes.bfloat16, "M8[s]", "U3", "i2,f4"]
)
def test_our_own_header_carries_any_dtype_and_aligns_the_payload(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype).T
    builder = DumpDataBuilder()
    builder.add(encode_header("op", outputs=[(array.dtype, array.shape)]))
    dump = builder.add(array, last=True)
    assert_array_equal(dump.outputs[0], array, strict=True)
    assert dump.tensors[0].payload.offset % 64 == dump.outputs[0].ctypes.data % 64 == 0


BAD = {
    "no data": [(b"", None)],
    "inside the 8-byte header length": [(DUMP[:5], None)],
    "header length, 5,000 bytes, is past the end": [(struct.pack("<Q", 5000) + DUMP[8:], None)],
    "past the end of any header": [(b"\xff" * 8, None)],
    "not a valid DumpData": [(struct.pack("<Q", 4) + b"\xff" * 4, None)],
    "not DumpData": [(bytes(8), None)],
    "gap: bytes 20 to 30": [(DUMP[:20], 0), (DUMP[30:], 30)],
    "gap: bytes 0 to 3": [(DUMP[3:], 3)],
    "overlaps": [(DUMP[:20], 0), (DUMP[19:], 19)],
    "offset -2": [(DUMP, -2)],
    "cut short": [(DUMP[:-1], None)],
    "too long": [(DUMP + b"x", None)],
    r"size of output 0, 44 bytes, disagrees with its shape: float32 \(3, 4\) takes 48": [
        (container(outputs=[tensor(X, size=44)]), None)
    ],
    "impossible shape": [(container(outputs=[tensor(X, shape=(0, 2**64 - 1), size=0)]), None)],
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_dump_names_its_operator_and_leaves_no_file(builder, tmp_path, cause):
    *earlier, (chunk, offset) = BAD[cause]
    for data, at in earlier:
        builder.add(data, offset=at)
    with pytest.raises(FormatError, match=f"Add.op1.*{cause}"):
        builder.add(chunk, offset=offset, last=True)
    with pytest.raises(FormatError, match=cause):
        builder.result()
    assert not list(tmp_path.iterdir())


def test_no_chunks_and_a_missing_last_chunk(builder, tmp_path):
    with pytest.raises(FormatError, match=r"Add\.op1: it has no chunks"):
        builder.result()
    missing = rf"Default/Add-op1\): its last chunk is missing, after {len(DUMP) - 1} of {len(DUMP)}"
    with pytest.raises(FormatError, match=missing), builder:
        builder.add(DUMP[:-1])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("chunk, offset", [(header(outputs=[PETABYTE]), 0), (b"x", 1 << 63)])
def test_a_failed_allocation_is_reported_at_once(builder, tmp_path, chunk, offset):
    with pytest.raises(StorageError, match=r"Add\.op1.*cannot (allocate|write) [\d,]{20}"):
        builder.add(chunk, offset=offset)
    assert not list(tmp_path.iterdir())


def test_misuse_costs_no_data(builder):
    builder.add(DUMP[:9])
    with pytest.raises(UsageError, match="not str"):
        builder.add("text")
    dump = builder.add(DUMP[9:], last=True)
    with pytest.raises(UsageError, match="after its last chunk"):
        builder.add(b"more")
    assert_whole(dump)


def test_an_interrupted_or_forgotten_builder_yields_nothing(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    DumpDataBuilder("forgotten", tmp_path / "a").add(DUMP[:20])
    builder = DumpDataBuilder("op", tmp_path / "b")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.pwrite", interrupt)
        builder.add(DUMP[:20])
    with pytest.raises(FormatError, match="interrupted"):
        builder.add(DUMP[20:], last=True)
    assert not list(tmp_path.iterdir())


def test_a_tensor_beyond_4_gib():
    if psutil.virtual_memory().available < 10 << 30:
        pytest.skip("needs 10 GiB of free memory")
    chunk, builder = np.zeros(1 << 20, np.float32), DumpDataBuilder()
    builder.add(header(outputs=[tensor(X, shape=(1025, len(chunk)), size=1025 * chunk.nbytes)]))
    for chunk[-1] in range(1025):
        builder.add(chunk)
    assert_array_equal(builder.add(b"", last=True).outputs[0][:, -1], np.arange(1025))


def test_a_tensor_on_disk_is_mapped(tmp_path):
    large = np.arange(1 << 16, dtype=np.float32)
    dump = DumpDataBuilder(path=tmp_path / "op").add(container(outputs=[large]), last=True)
    assert isinstance(dump.outputs[0].base, np.memmap)
    assert_array_equal(dump.outputs[0], large)


@pytest.mark.parametrize("where", ["None", "'merged'"])
def test_merging_needs_the_tensor_and_a_chunk_or_on_disk_only_a_chunk(tmp_path, where):
    script = f"""
        import re, numpy as np
        from gpudebug.formats.dumps import DumpDataBuilder, encode_header
        def status(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        chunk, start = np.ones(1 << 20, "u1"), encode_header("op", outputs=[("u1", [64 << 20])])
        before, builder = status("VmRSS"), DumpDataBuilder("op", {where})
        for at in reversed(range(64)):  # the header comes last, which is the hard order
            builder.add(chunk, offset=len(start) + (at << 20))
        dump = builder.add(start, offset=0, last=True)
        print(status("VmHWM") - before, dump.outputs[0].sum())
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path)
    grown_mib, total = map(int, output.split())
    assert total == 64 << 20
    assert grown_mib <= (64 if where == "None" else 0) + 6


@pytest.mark.parametrize("on_disk", [False, True])
def test_threads_interleave_operators_and_a_bad_one_costs_only_itself(tmp_path, on_disk):
    dumps = {f"/dump/{n % 2}/Op.{n // 2}": container(outputs=[X + n]) for n in range(20)}
    dumps["/dump/0/Bad"] = container(outputs=[tensor(X, size=7)])
    dumps["/dump/0/Huge"] = header(outputs=[PETABYTE]) + bytes(50)
    work = [(name, at) for name, data in dumps.items() for at in range(0, len(data), 7)]
    random.Random(0).shuffle(work)
    assembler, raised = DumpAssembler(tmp_path if on_disk else None), set()

    def add(job):
        name, at = job
        try:
            assembler.add(name, dumps[name][at : at + 7], offset=at)
        except (FormatError, StorageError):
            raised.add(name)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, work))
    assert len(assembler.pending) == 20
    done = [assembler.add(name, b"", last=True) for name in dumps]
    assembler.close()

    assert raised == set(assembler.errors) == {"/dump/0/Bad", "/dump/0/Huge"}
    assert done[20:] == [None, None]
    for n, dump in enumerate(done[:20]):
        assert_array_equal(dump.outputs[0], X + n)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 20 * on_disk


def test_closing_names_each_unfinished_operator_and_a_name_can_be_used_again(tmp_path):
    with (
        pytest.raises(FormatError, match=r"(?s)first.*missing.*second.*missing"),
        DumpAssembler(tmp_path) as assembler,
    ):
        assembler.add("first", DUMP[:3])
        assembler.add("second", DUMP[:-3])
        with pytest.raises(FormatError, match="cut short"):
            assembler.add("third", DUMP[:-3], last=True)
        assert_whole(assembler.add("third", DUMP, last=True))
    assert [path.name for path in tmp_path.iterdir()] == ["third"]


def test_a_name_cannot_leave_the_folder(tmp_path):
    with pytest.raises(UsageError, match="no file below"):
        DumpAssembler(tmp_path / "dumps").add("../outside", DUMP, last=True)
    assert not list(tmp_path.iterdir())


def test_the_c_struct_of_a_chunk():
    class DumpChunk(ctypes.Structure):
        _fields_ = (
            ("fileName", ctypes.c_char * 4096),
            ("bufLen", ctypes.c_uint32),
            ("isLastChunk", ctypes.c_uint32),
            ("offset", ctypes.c_int64),
            ("flag", ctypes.c_int32),
            ("dataBuf", ctypes.c_uint8 * 512),
        )

    def chunk(data, last):
        return DumpChunk(b"/dump/Add", len(data), last, -1, 0, tuple(data))

    assembler = DumpAssembler()
    assert assembler.add_dump_chunk(chunk(DUMP[:4], 0)) is None
    with pytest.raises(UsageError, match="bufLen 9 but 2 bytes"):
        assembler.add_dump_chunk(bytes(chunk(bytes(9), 0))[:4118])
    dump = assembler.add_dump_chunk(chunk(DUMP[4:], 1))
    assert dump.name == "/dump/Add"
    assert_whole(dump)
