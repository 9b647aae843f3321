"""Healthy operators on the host are checked in C. Keeping their tensors sends them to the log."""

import pandas as pd
import pytest

from gpudebug.capture.tensors import log
from tests.support.findings import only
from tests.support.torch_cells import with_model

torch = pytest.importorskip("torch")

BEFORE = "borrowed = torch.from_numpy(np.arange(6.0))"
WORK = """
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    step(optimizer, x)
a = x.bfloat16().T.contiguous()[1:, ::2].expand(2, 3, 3) * 2
b = borrowed.view(2, 3).T.add_(1).to(torch.complex64)
torch.mul(x, x, out=torch.zeros(6, 4))[:, 1].mul_(2)
torch.ones(0, 2).sum(), torch.ones([1] * 7) + 1, x.max(1)
"""


def test_their_rows_are_those_that_the_log_would_write():
    quick, kept = (with_model(WORK, BEFORE, keep_all=each).tensors for each in (False, True))
    columns = quick.columns.difference(["time_ns", "kept", "filename", "call_id"])
    measured = quick["note"] == ""  # `empty` gives other bytes each time
    assert len(quick) > 500 and quick["call_id"].nunique() == kept["call_id"].nunique()
    pd.testing.assert_frame_equal(quick.loc[measured, columns], kept.loc[measured, columns])


def test_a_late_nan_is_found_with_the_input_that_it_overwrote(monkeypatch):
    monkeypatch.setattr(log, "FULL_CALLS", 100)
    rec = with_model("z = torch.full((2, 3), 150.5).T\nfor _ in range(152):\n z -= 1\nz.sqrt_()")
    row = rec.first_nonfinite()
    assert (row.op, row.input_values) == ("sqrt_", (-1.5,))
    assert rec.tensor(row.name - 1).tolist() == [[-1.5] * 2] * 3
    assert rec.tensors["call_id"].nunique() < 110


def test_modules_that_share_a_line_are_told_apart():
    source = """
    net = nn.Sequential(*(nn.Threshold(9, value) for value in (1, 2, np.inf)))
    net[1].forward = net[0].forward = net[2].forward = lambda x: x.log()
    z = net(x * 0 + 2)
    """
    assert " in Sequential.2 on " in only(with_model(source), "nan").message


def test_a_compiled_function_with_a_graph_break_compiles_nothing_of_ours(compiler):
    source = """
    graphs = []
    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def broken(x):
        return torch._dynamo.disable(torch.cos, recursive=False)(x.sin()).neg().log()
    z = broken(x * 9)
    assert len(graphs) == 2
    del broken  # while it is alive, later tests would not be traced inside their functions
    """
    assert with_model(source).first_nonfinite().op == "log"
