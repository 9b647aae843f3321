"""What would be a device-side assert in PyTorch. Its CPU kernels say which calls are wrong."""

import contextlib
import textwrap
import traceback

import pytest

import gpudebug
from gpudebug.analysis.checks import found_rows
from gpudebug.recording import Recording
from tests.support.findings import alarms, only
from tests.support.torch_cells import MODEL
from tests.support.traced_calls import traced

torch = pytest.importorskip("torch")

TENSORS = """
import torch, torch.nn.functional as F
from torch import nn, tensor
torch.manual_seed(0)
out, w, row = torch.randn(4, 10), torch.randn(10, 2), torch.randn(10)
targets, fine, back = tensor([0, 9, 1, 10]), tensor([0, 9, 1, 2]), tensor([0, -10, 1, -1])
p, four, mask = tensor([0.0, 1.0, 0.5, 0.5]), torch.ones(4), tensor([True, True, True, True])
over, nan = tensor([0.0, 1.0000001, 0.5, 0.5]), tensor([0.0, 1.0, float("nan"), 0.5])
batch = {"labels": tensor([[0, 1, 2], [3, 4, 12]])}
"""
WRONG = {
    "F.cross_entropy(out, targets)": "label 10 at targets[3]; the output has 10 classes",
    "F.cross_entropy(out, back, label_smoothing=0.1)": "label -10 at back[1];",
    "F.nll_loss(row, targets[3])": "label 10 at targets[3];",
    "F.cross_entropy(out, batch['labels'][:, 1:].flatten())": "label 12 at [3] of the labels;",
    "F.cross_entropy(torch.ones(6, 10), batch['labels'].view(-1))": "batch['labels'][1, 2];",
    "F.cross_entropy(torch.ones(2, 10, 3), batch['labels'])": "batch['labels'][1, 2];",
    "F.multi_margin_loss(out, targets)": "label 10 at targets[3];",
    "F.multilabel_margin_loss(four, targets)": "label 9 at targets[1]; the output has 4 classes",
    "F.one_hot(targets, 10)": "label 10 at targets[3]; num_classes is 10",
    "F.one_hot(back)": "label -10 at back[1]; a label cannot be negative",
    "F.embedding(targets, w)": "index 10 at targets[3]; the embedding has 10 rows",
    "F.embedding(back, w)": "index -10 at back[1];",
    "F.embedding(targets, w, max_norm=1.0)": "index 10 at targets[3];",
    "F.embedding_bag(batch['labels'], w)": "index 12 at batch['labels'][1, 2];",
    "out.gather(1, targets[:, None])": "10 at targets[3]; dimension 1 of out has size 10",
    "row.gather(0, back)": "index -10 at back[1];",
    "row.scatter(0, targets, 1.0)": "targets[3]",
    "row.scatter_add_(0, targets, four)": "targets[3]",
    "row.scatter_reduce(0, targets, four, 'amax')": "targets[3]",
    "out.index_select(-1, targets)": "dimension 1 of out has size 10",
    "row.index_add(0, targets, four)": "targets[3]",
    "row.index_copy(0, back, four)": "back[1]",
    "row.index_fill(0, targets, 0)": "targets[3]",
    "row.masked_scatter(row == row, four)": "the source has only 4 elements",
    "row.take(targets)": "row has 10 elements",
    "row.take_along_dim(targets)": "index 10 at targets[3];",
    "row.put_(targets, four)": "targets[3]",
    "out[fine]": "index 9 at fine[1]; dimension 0 of out has size 4",
    "out[mask, targets]": "dimension 1 of out",
    "out[:, targets] = 0": "dimension 1 of out",
    "row[[0, -11]]": "index -11 at [1] of the indices;",
    "F.max_unpool1d(four[None], targets[None], 2)": "index 9 at targets[1];",
    "F.binary_cross_entropy(over, p)": "input 1.00000012 at over[1]; binary cross-entropy needs",
    "F.binary_cross_entropy(nan, p)": "input nan at nan[2];",
    "F.binary_cross_entropy(p, -four)": "target -1 at [0] of the targets;",
    "torch.multinomial(nan, 1)": "probability nan at nan[2]; multinomial needs them finite",
    "torch.multinomial(1 / p, 1)": "probability inf at [0] of the probabilities;",
    "torch.multinomial(p[:, None], 1)": "only zeros at [0] of the rows;",
    "torch.bernoulli(over)": "over[1]",
    "torch.poisson(-four)": "rate -1",
}
RIGHT = [
    *("F.cross_entropy(out, targets, ignore_index=10)", "F.cross_entropy(out, out.softmax(1))"),
    *("F.cross_entropy(out, tensor([0, -100, 1, 2]))", "F.cross_entropy(out[:0], fine[:0])"),
    *("F.nll_loss(out, fine.byte())", "F.multilabel_margin_loss(four, tensor([3, -1, 0, 0]))"),
    *("F.one_hot(targets)", "F.one_hot(fine, num_classes=10)", "F.embedding(fine.int(), w)"),
    *("F.embedding_bag(fine, w, tensor([0, 4]), include_last_offset=True)", "row[back]"),
    *("out[mask, back]", "out[None, ..., back]", "out[mask]", "out[fine[:0], targets[3:]]"),
    *("row.take(back)", "out.take(targets)", "row.index_fill(0, back, 0)", "row.put(back, four)"),
    *("row[0].gather(0, fine[0])", "out.take_along_dim(fine[:, None], 1)"),
    *("F.binary_cross_entropy(p, p)", "torch.multinomial(p * 7, 2)", "torch.bernoulli(p)"),
    *("row.clone().bernoulli_(0.5)", "torch.bernoulli(row, 0.5)", "F.dropout(row)"),
    "torch.vmap(lambda i: F.one_hot(i, 10) * row[i])(fine)",
    "out.to_sparse().index_select(1, back).to_dense()",
    "torch.tensor(w.to('meta')[targets.to('meta')].shape)",
]
MODES = ["contextlib.nullcontext()", "torch.inference_mode()"]


def checked(source, before="", **options):
    run = traced(source, f"import contextlib{TENSORS}{before}", api=False, check=True, **options)
    return run, Recording(run.trace)


def each_caught(lines, mode):
    tried = "".join(f"try: {line}\nexcept Exception as e: errors.append(e)\n" for line in lines)
    return f"errors = []\nwith {mode}:\n{textwrap.indent(tried, '    ')}"


def assert_all_are_refused(mode, before=""):
    run, rec = checked(each_caught(WRONG, mode), before)
    for (line, saying), error in zip(WRONG.items(), run.namespace["errors"], strict=True):
        assert isinstance(error, gpudebug.DeviceAssertError), (line, error)
        assert saying in str(error), line
    assert list(found_rows(rec._trace)["lineno"]) == list(range(3, 3 + 2 * len(WRONG), 2))


def test_pytorch_itself_refuses_these():
    exec(TENSORS + each_caught(WRONG, MODES[0]), plain := {"contextlib": contextlib})
    assert len(plain["errors"]) == len(WRONG)
    assert all(isinstance(each, IndexError | RuntimeError) for each in plain["errors"])


@pytest.mark.parametrize("mode", MODES)
def test_each_is_refused_in_the_users_terms(mode):
    assert_all_are_refused(mode)


@pytest.mark.parametrize("mode", MODES)
def test_correct_calls_are_quiet_and_unchanged(mode):
    source = f"with {mode}:\n    results = [{', '.join(RIGHT)}]"
    exec(TENSORS + source, plain := {"contextlib": contextlib})
    run, rec = checked(source)
    assert (run.error, alarms(rec)) == (None, [])
    torch.testing.assert_close(
        run.namespace["results"], plain["results"], rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("options", [{}, {"tensors": True}, {"training": True}])
def test_a_bad_label_ends_the_cell_at_its_line(options):
    source = "optimizer = torch.optim.SGD(model.parameters())\nstep(optimizer, x, y)\n"
    source += "y[4] = 3\nloss = F.cross_entropy(model(x), y)"
    run, rec = checked(source, MODEL, **options)
    assert str(run.error) == "label 3 at y[4]; the output has 3 classes"
    assert traceback.extract_tb(run.error.__traceback__)[-1].lineno == 4
    assert alarms(rec) == [("error", "index")]
    assert only(rec, "index", "`F.cross_entropy(model(x), y)` at ").lineno == 4
    assert not torch._C._len_torch_dispatch_stack()


def test_a_module_is_named_and_can_be_ignored():
    before = "net = nn.Sequential(nn.Identity(), nn.Embedding(10, 2))"
    only(checked("net(targets)", before)[1], "index", "`Sequential.1` at ")
    run, rec = checked("net(targets)", before, ignore=["Sequential.1"])
    assert type(run.error) is IndexError
    only(rec, "index", "Ignored, as asked")


def test_training_and_the_first_nan_are_as_without_it():
    source = (
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "for _ in range(2): step(optimizer, x[torch.randperm(6)])\n"
        "z = torch.log(x)"
    )
    alone, both = (traced(source, MODEL, tensors=True, check=check) for check in (False, True))
    weights = [list(run.namespace["model"].parameters()) for run in (alone, both)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    recs = [Recording(run.trace) for run in (alone, both)]
    assert list(recs[0].tensors["op"]) == list(recs[1].tensors["op"])
    said = [only(rec, "nan") for rec in recs]
    assert len({each.message.replace(each.filename, "") for each in said}) == 1
    only(recs[1], "coverage", "the arguments of 4 PyTorch operators")


def test_compiled_code_is_still_compiled(compiler):
    before = (
        "graphs = []\n"
        "def backend(graph, inputs): graphs.append(graph); return graph\n"
        "def f(w, i): return F.embedding(i, w).sum() + F.one_hot(i, 10).sum()\n"
    )
    source = "g = torch.compile(f, backend=backend, fullgraph=True)\n"
    source += "same = g(w, fine) == g(w, fine) == f(w, fine); count = len(graphs)\ng(w, targets)"
    run, _ = checked(source, before)
    found = bool(run.namespace.get("same")), run.namespace.get("count"), str(run.error)
    del run.namespace["g"]  # Dynamo keeps the namespace
    assert found == (True, 1, "index 10 at i[3]; the embedding has 10 rows")


ON_GPU = """
for name in ("out", "w", "row", "targets", "fine", "back", "p", "four", "mask", "over", "nan"):
    globals()[name] = globals()[name].cuda()
batch["labels"] = batch["labels"].cuda()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_the_context_lives_on(mode):
    with torch.device("cuda"):
        assert_all_are_refused(mode, ON_GPU)
    torch.cuda.synchronize()
    assert torch.ones(3, device="cuda").sum().item() == 3


@pytest.mark.gpu
def test_a_graph_can_be_captured():
    source = "with torch.cuda.graph(torch.cuda.CUDAGraph()):\n    F.embedding(fine, w)"
    run, rec = checked(source, ON_GPU)
    assert run.error is None
    only(rec, "not_checked", "CUDA graph")
