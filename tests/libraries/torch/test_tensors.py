import contextlib
import gc
import math
import weakref

import numpy as np
import pytest

import gpudebug
from gpudebug.errors import NonFiniteError
from tests.support.findings import alarms, only
from tests.support.notes import notes
from tests.support.traced_calls import checked

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    torch.manual_seed(0)
    return request.param


@contextlib.contextmanager
def recorded(**options):
    with gpudebug.record(tensors=True, **options) as rec:
        yield rec
    assert not notes(rec, "fault")


class Log(nn.Module):
    def forward(self, x):
        return torch.log(x)


class Length(nn.Module):
    def forward(self, x):
        squares = (x * x).sum(-1)
        return squares.sqrt()


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4, bias=False), head)

    def forward(self, x):
        return self.body(x).sum()


def test_forward(device):
    net, x = Net(Log()).to(device), torch.randn(3, 4, device=device)
    with recorded() as rec:
        net(x).backward()
    row, hidden = rec.first_nonfinite(), net.body[0](x).detach().cpu().numpy()
    assert (row.op, row.module, row.source) == ("log", "Net.body.1", "return torch.log(x)")
    assert row.device == {"cpu": "host", "cuda": "cuda:0"}[device]
    assert row.first_index == tuple(np.argwhere(hidden < 0)[0])
    np.testing.assert_array_equal(rec.tensor(row.name - 1), hidden)
    assert "export_replay('nan.ipynb', reduce='nan')" in only(rec, "nan").next_step


def test_backward_is_blamed_on_its_forward_line(device):
    net = Net(Length()).to(device)
    with recorded() as rec:
        loss = net(torch.zeros(3, 4, device=device))
        loss.backward()
    row = rec.first_nonfinite()
    assert (row.op, row.module) == ("SqrtBackward0.div", "Net.body.1")
    assert row.source == "return squares.sqrt()"
    assert (
        only(rec, "nan", "`mul` in the backward pass of Net.body.1 (MulBackward0)").severity
        == "error"
    )
    assert "from 0 * inf" in only(rec, "nan").message
    assert rec.tensors.query(f"call_id == {only(rec, 'nan').call_id}")["nan_count"].sum() > 0


def test_a_custom_backward_is_blamed_on_its_own_line(device):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return (-grad).sqrt()

    x = torch.ones(2, device=device, requires_grad=True)
    with recorded() as rec:
        Root.apply(x).sum().backward()
    assert rec.first_nonfinite().source == "return (-grad).sqrt()"


def train(device):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.BatchNorm1d(5), nn.Flatten()
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5, device)
    for _ in range(2):
        optimizer.zero_grad()
        hidden = model[1:](model[0](torch.randn(3, 5, 8, device=device), mask))
        loss = nn.functional.cross_entropy(hidden, torch.arange(3, device=device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return loss.item(), model[1].running_var.tolist()


def test_healthy_training_is_unchanged_and_raises_no_alarm(device):
    with recorded(stop_on_nan=True) as rec:
        traced = train(device)
    plain = train(device)
    assert traced[0] == pytest.approx(plain[0], rel=1e-3)
    assert traced[1] == pytest.approx(plain[1], rel=1e-3)
    assert rec.first_nonfinite() is None
    assert rec.tensors.query("note == ''")["nan_count"].notna().all()


def test_masks_fills_and_formulas_that_mask_their_own_nan_raise_no_alarm(device):
    with recorded(stop_on_nan=True) as rec:
        scores = torch.randn(3, 3, device=device)
        scores.masked_fill(scores > 9, -math.inf).masked_fill(scores == scores.max(), -math.inf)
        (scores + torch.full((3, 3), -math.inf, device=device).triu(1)).softmax(-1)
        scores[0, 0] = math.nan
        scores * 2
        zero = torch.zeros(3, device=device, requires_grad=True)
        (zero.norm() + zero.std() + (zero ** (zero + 2)).sum()).backward()
    assert zero.grad.isfinite().all()
    assert rec.tensors.query("op.str.contains('Backward')")["nan_count"].sum() > 0
    assert rec.first_nonfinite() is None


def test_a_formula_that_fails_to_mask_is_blamed(device):
    exponent = torch.ones(2, device=device, requires_grad=True)
    with recorded() as rec:
        (torch.tensor([2.0, -2.0], device=device) ** exponent).sum().backward()
    assert rec.first_nonfinite().op == "PowBackward1.log"


def test_a_fully_masked_row(device):
    with recorded() as rec:
        scores = torch.ones(2, 2, device=device)
        scores.masked_fill(scores > 0, -math.inf).softmax(-1)
    assert rec.first_nonfinite().op == "_softmax"
    assert (
        "The inf was a fill or a mask, first seen at `scores.masked_fill(scores > 0,"
        in rec.report()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_narrow_types_are_measured_and_kept(device, dtype):
    with recorded(keep="_to_copy") as rec:
        torch.tensor([[1.5, -2], [0, 3]], device=device).T.to(dtype)
    row = rec.tensors.iloc[-1]
    assert (row["min"], row["max"], row.zero_count) == (-2, 3, 1)
    assert rec.tensor(row.name).astype("f4").tolist() == [[1.5, 0], [-2, 3]]


def test_a_write_that_pytorch_does_not_see_is_not_blamed_on_the_next_operator():
    with recorded() as rec:
        x = torch.ones(3)
        x.numpy()[1] = np.nan
        x * 2
    assert rec.first_nonfinite().io == "input"


def test_stop_on_nan_in_a_backward_pass(device):
    x = torch.zeros(2, device=device, requires_grad=True)
    with pytest.raises(NonFiniteError, match="SqrtBackward0"), recorded(stop_on_nan=True):
        x.sqrt().sum().backward()
    assert x.grad is None


def test_tensors_are_not_kept_alive_or_frozen(device):
    gc.disable()
    try:
        with recorded(keep_all=True):
            x = torch.ones(4, device=device) * 2
            x.resize_(64)
            storage = weakref.ref(x.untyped_storage())
            del x
            assert storage() is None
    finally:
        gc.enable()


def test_other_kinds_of_tensor_pass_through():
    with recorded() as rec:
        assert (torch.eye(2).to_sparse() * 2).to_dense().sum() == 4
        assert (torch.ones(2, device="meta") + 1).shape == (2,)
        assert torch.func.vmap(torch.func.grad(torch.sin))(torch.zeros(2)).tolist() == [1, 1]
        with torch.inference_mode():
            assert torch.ones(0, 3).add_(1).sum() == 0
    assert "sparse" in " ".join(notes(rec, "unseen"))


def test_the_mode_is_removed_even_from_under_another():
    from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

    with recorded():
        other = TorchDispatchMode().__enter__()
    stack = _get_current_dispatch_mode_stack()
    other.__exit__(None, None, None)
    assert stack == [other]


@pytest.mark.gpu
def test_cuda_graphs_streams_and_the_allocator_are_undisturbed():
    def work():
        torch.cuda.reset_peak_memory_stats()
        x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
            torch.ones(3).log()
        graph.replay()
        return (y + 1).sum().item(), torch.cuda.max_memory_allocated()

    work()
    plain = work()
    with recorded() as rec:
        assert work() == plain
    assert rec.tensors["note"].str.contains("capturing").any()
    assert not notes(rec, "dropped")


TORCH = "import torch, torch.nn.functional as F\nfrom torch import nn\n"


def test_operands_are_named_as_the_user_wrote_them():
    rec = checked("u = torch.ones(2)\nv = u / (u - 1)\nprint(v.sum().item())\ndel v", TORCH)
    message = only(rec, "inf").message
    assert message.startswith("First inf: `u / (u - 1)` on") and "It reached `print`" in message
    assert "u[0] was 1.0, (u - 1)[0] was 0.0" in message


def test_a_mask_that_reaches_the_loss_is_an_error():
    before = TORCH + "logits = torch.tensor([[1, -torch.inf, 0]], requires_grad=True)"
    rec = checked(
        "F.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.1).backward()", before
    )
    assert alarms(rec) == [("error", "inf")] and "It reached the loss" in only(rec, "inf").message
    assert alarms(checked("loss = F.cross_entropy(logits, torch.tensor([0]))", before)) == []


def test_a_nan_that_is_written_into_a_weight_is_an_error():
    before = TORCH + "net = nn.Linear(2, 2); optimizer = torch.optim.SGD(net.parameters(), 0.1)"
    source = """
    net.weight.data[0, 0] = float("nan")
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    """
    finding = only(checked(source, before), "nan")
    assert (finding.severity, finding.lineno) == ("error", 1)
    assert "the weight `net.weight`" in finding.message


def test_position_buckets_and_a_mask_from_a_logarithm_are_a_note():
    source = """
    distance = torch.arange(4)
    buckets = torch.where(distance < 2, distance, torch.log(distance / 2).long())
    mask = torch.ones(3, 3).tril().log()
    attention = (torch.ones(3, 3) + mask).softmax(-1)
    """
    rec = checked(source, TORCH, max_calls=1)
    assert alarms(rec) == [] and only(rec, "inf").op == "log"


def test_a_nan_is_followed_from_numpy_and_back():
    rec = checked("y = (torch.tensor(np.sqrt(-np.ones(2))) * 2).numpy() + 1", TORCH)
    assert alarms(rec) == [("error", "nan")] and only(rec, "nan").op == "sqrt"


def test_a_module_can_be_ignored():
    namespace = {"net": Net(Log()), "torch": torch}
    rec = checked("y = net(-torch.eye(4))", namespace=namespace, stop_on_nan=True, ignore="body.1")
    assert alarms(rec) == [] and rec.tensors["nan_count"].sum() > 0
