from xml.parsers import expat

import numpy as np
import pytest
import zmq

import gpudebug


def in_cython():
    np.random.default_rng(0).integers(3, 1)


def in_cython_written_as_python():
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.close()
    socket.send(b"")


def in_c():
    parser = expat.ParserCreate()
    parser.StartElementHandler = len
    parser.Parse("<a/>")


@pytest.mark.parametrize(
    ("fail", "line"), [(in_cython, 1), (in_cython_written_as_python, 3), (in_c, 3)]
)
def test_an_error_in_compiled_code_is_placed_on_the_users_line(fail, line):
    with pytest.raises((ValueError, TypeError, zmq.ZMQError)), gpudebug.record() as rec:
        fail()
    (ended,) = rec.findings.query("kind == 'exception'").itertuples()
    assert (ended.filename, ended.lineno) == (__file__, fail.__code__.co_firstlineno + line)
