import ast
import struct

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpudebug.errors import FormatError
from gpudebug.replay.data_file import DataFile
from gpudebug.replay.literals import Literals
from gpudebug.replay.names import Names
from gpudebug.replay.text import one_line, string_literal
from gpudebug.store.calls import CallLog, Made, Named, Opaque, Scalar

any_float = st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("<d", bits)[0])
floats = any_float | st.floats() | st.sampled_from([0.0, -0.0, 1.0, -float("nan")])
awkward_text = st.text("\"'\\\n\r\t\0\x0c\u2028\ud800 a#%>.{") | st.text()
atoms = (
    st.none()
    | st.booleans()
    | st.integers()
    | floats
    | st.builds(complex, floats, floats)
    | awkward_text
    | st.binary()
    | st.just(...)
)
values = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(awkward_text, inner, max_size=3)
        | st.builds(slice, inner, inner, inner)
    ),
    max_leaves=6,
)


def literals():
    log = CallLog()
    return Literals(Names(log), DataFile(log))


def evaluate(value):
    return eval(literals().value(value), {"np": np})


def bits(value):
    if isinstance(value, float | complex):
        return type(value), struct.pack("<2d", value.real, value.imag)
    if isinstance(value, list | tuple):
        return type(value), [bits(item) for item in value]
    if isinstance(value, dict):
        return dict, bits(list(value.items()))
    if isinstance(value, slice):
        return slice, bits([value.start, value.stop, value.step])
    return type(value), value


@settings(max_examples=200)
@given(values)
@example([1e-7, -1j, complex(-0.0, 0.0), complex(1, -0.0), (), (1,), 10**5000 * -1])
def test_values_are_exact(value):
    assert bits(evaluate(value)) == bits(value)


@pytest.mark.parametrize("dtype", ["i1", "u8", "i8", "f2", "f4", "f8", "c8", "c16", "M8[ms]", "g"])
def test_scalars_are_exact(dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    special = [0, 1, -0.0, np.inf, np.nan, 0.1] if dtype.kind in "fc" else [0, 1]
    samples = [
        *np.array(special).astype(dtype),
        *np.frombuffer(rng.bytes(200 * dtype.itemsize), dtype),
    ]
    for scalar in samples:
        copy = evaluate(Scalar(dtype.str, scalar.tobytes()))
        assert (copy.dtype, copy.tobytes()[:10]) == (dtype, scalar.tobytes()[:10])
        assert dtype.char == "g" or copy.tobytes() == scalar.tobytes()


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (Scalar("<f4", np.float32(0.1).tobytes()), "np.float32(0.1)"),
        (Scalar("|b1", b"\1"), "np.True_"),
        (Scalar("<c8", np.complex64(1 + 2j).tobytes()), "np.complex64(1+2j)"),
        ([float("nan"), -float("inf"), 2j], "[np.nan, -np.inf, 2j]"),
        (Made(Named("numpy", "dtype"), ("<f4",)), 'np.dtype("float32")'),
        (Made(Named("numpy", "dtype"), (">f4",)), 'np.dtype(">f4")'),
        (Named("numpy.linalg", "norm"), "np.linalg.norm"),
        (Named("builtins", "float"), "float"),
        ('extern "C"\n{\n}', '"""extern "C"\n{\n}"""'),
    ],
)
def test_values_read_as_people_write_them(value, code):
    assert literals().value(value) == code


def test_subscripts():
    class Keys:
        def __getitem__(self, key):
            return key

    for text in [
        "1",
        ":",
        "1:",
        ":-1",
        "::2",
        "1:2:3",
        "1,",
        "()",
        "..., None, 1:3",
        "[1, 2], ::-1",
    ]:
        assert literals().subscript(eval(f"keys[{text}]", {"keys": Keys()})) == text


@settings(max_examples=200)
@given(st.text('"\\\n a\t') | awkward_text)
def test_text_cannot_leave_a_string_or_a_comment(text):
    assert ast.literal_eval(string_literal(text)) == text
    assert ast.parse(f"# {one_line(text)}").body == []
    assert len(f"# {one_line(text)}".splitlines()) == 1


def test_ipython_leaves_multiline_strings_alone():
    from IPython.core.inputtransformer2 import TransformerManager

    for text in ["a\n>>> b\n... c", "\nIn [1]: b\n   ...: c", "a\n%time b\n!ls\nwhat?\n"]:
        cell = TransformerManager().transform_cell(f"x = {string_literal(text)}")
        assert ast.literal_eval(ast.parse(cell).body[0].value) == text


@pytest.mark.parametrize(
    "value", [Named("numpy", "x; import os"), Named("os\nimport sys", "x"), Opaque("<lambda>")]
)
def test_what_is_not_a_name_is_refused(value):
    with pytest.raises(FormatError, match="damaged"):
        literals().value(value)
