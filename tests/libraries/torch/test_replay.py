import json
import runpy
from dataclasses import replace

import nbformat
import pytest

import gpudebug
from gpudebug.cli import main
from gpudebug.errors import FormatError, UsageError
from gpudebug.recording import Recording
from gpudebug.store.tables.tensors import RECIPES
from tests.support.torch_cells import with_model

torch = pytest.importorskip("torch")


def replayed(rec, tmp_path, **options):
    """The script's calls, and its variables. Its checks raise unless it reproduces."""
    path = rec.export_replay(tmp_path / "nan.py", **options).path
    return path.read_text().partition("DATA_FILE = find_data")[2], runpy.run_path(str(path))


def test_a_saved_backward_failure_is_verified_in_a_fresh_process(tmp_path, capsys):
    rec = with_model(
        "w = torch.tensor([4.0, 0]).requires_grad_(); ((w * 4).sqrt() * 3).sum().backward()"
    )
    saved, path = str(rec.save(tmp_path / "run.gpudebug")), tmp_path / "nan.ipynb"
    assert main(["replay", saved, str(path), "--verify"]) == 0
    assert "Verified. The same failure in a fresh process." in capsys.readouterr().out
    nbformat.validate(notebook := nbformat.read(path, 4))
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    imports = {line.split()[1] for line in code.split("\n") if line.startswith(("import", "from"))}
    assert imports == {"os", "pathlib", "typing", "torch"}
    code, variables = replayed(gpudebug.load(saved), tmp_path)
    assert "torch.ops.aten.sqrt.default(x)" in code
    assert (variables["x"].tolist(), variables["gradient"].tolist()) == ([16, 0], [3, 3])
    assert variables["gradients"][0].tolist() == [0.375, float("inf")]


def with_recipe(rec, change):
    rows = rec._trace.table(RECIPES).to_dict("records")
    tables = {
        RECIPES.name: RECIPES.build([row | {"recipe": change(row["recipe"])} for row in rows])
    }
    return Recording(replace(rec._trace, tables={**rec._trace.tables, **tables}))


def test_a_replay_that_does_not_fail_is_not_verified(tmp_path):
    rec = with_recipe(with_model("z = x.log()"), lambda text: text.replace("aten.log", "aten.exp"))
    verdict = rec.export_replay(tmp_path / "nan.py", reduce="nan").verdict
    assert verdict.status == "differs" and "0 NaN and 0 inf, where the original had" in verdict.text


def test_autocast_and_the_real_inputs(tmp_path):
    before = "model.fc.weight.data[2] = 6e4"
    rec = with_model("with torch.autocast('cpu', torch.float16): z = model.fc(x.abs())", before)
    code, variables = replayed(rec, tmp_path)
    assert 'with torch.autocast("cpu", torch.float16):\n    result = torch.ops.aten.addmm' in code
    weight = variables["mat2"]
    assert (weight.dtype, weight.stride(), weight[0, 2]) == (torch.float16, (1, 4), 6e4)


@pytest.mark.parametrize(
    ("source", "operator"),
    [
        ("z = x.T.clone().sub_(9).log_()", "log_.default(x)"),
        ("z = torch.div(x, 0, out=torch.empty(6, 4))", "div.out("),
        ("z = (x * 1e5).to(torch.float16)", "dtype=torch.float16"),
        ("z = x.bfloat16().to(torch.complex64) * 3e38j", 'complex("3e+38j")'),
        ("z = x.masked_fill(x < 9, -np.inf).softmax(1)", "_softmax.default("),
        ("z = F.cross_entropy(x, y * 0 - 100)", "nll_loss_forward.default(x, target, None, 1"),
        ("z = model.eval()(x * 3e38)", "aten."),
        ("x[0, 0] = np.nan; model(x).sum().backward()", "aten."),
        ("step(torch.optim.Adam(model.half().parameters(), foreach=True), x.half())", "_foreach_"),
        ("step(torch.optim.AdamW(model.parameters(), 1e39, fused=True), x)", "_fused_adamw_"),
        ("w = (x * 0 + 1).requires_grad_(); (w * 1).acos().sum().backward()", "acos.default(x)"),
        ("w = (x * 0).requires_grad_(); (w * 1).sqrt_().sum().backward()", "(x.clone())"),
        (
            "w = (x * 0).requires_grad_()\n"
            "checkpoint(lambda w: (w * 2).sqrt().exp(), w, use_reentrant=False).sum().backward()",
            "sqrt.default(x)",
        ),
        ("model.fc(x * 1e30).backward(torch.full((6, 8), 1e10))", "addmm.default("),
    ],
)
def test_failures_are_reproduced(tmp_path, capsys, source, operator):
    code, _ = replayed(with_model(source), tmp_path)
    assert operator in code and "as in the original" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")
def test_a_failure_on_a_gpu(tmp_path):
    rec = with_model(
        "step(torch.optim.Adam(model.half().cuda().parameters()), x.half().cuda(), y.cuda())"
    )
    assert "vanishes in float16" in rec.report()
    assert replayed(rec, tmp_path)[1]["x"].is_cuda


def test_a_batch_is_written_as_data(tmp_path):
    source = "for batch in DataLoader(x, 2): model(batch).sum().backward()"
    _, variables = replayed(with_model(source, "x[3, 1] = np.nan"), tmp_path)
    assert variables["data"].isnan().nonzero().tolist() == [[1, 1]]


def test_numpy_calls_are_exported_unless_an_operator_raised_the_alarm(tmp_path):
    path = tmp_path / "nan.py"
    harmless = with_model("a = np.ones(2) * 2; x.log()")
    assert "np.ones" in harmless.export_replay(path).path.read_text()
    with pytest.raises(UsageError, match="no call -99"):
        harmless.export_replay(path, reduce=-99)
    harmful = with_model("a = np.ones(2) * 2; z = x.log()")
    assert "aten.log" in harmful.export_replay(path).path.read_text()


def test_what_cannot_be_exported_is_refused(tmp_path):
    path, rec = tmp_path / "nan.py", with_model("z = x.log()")
    with pytest.raises(UsageError, match="only one that gave NaN or inf"):
        with_model("z = x.exp()").export_replay(path)
    with pytest.raises(UsageError, match="larger --tensor-budget"):
        with_model("z = x.log()", tensor_budget=1).export_replay(path)
    with pytest.raises(UsageError, match="are for NumPy and CuPy calls"):
        rec.export_replay(path, on_numpy=True)
    with pytest.raises(UsageError, match="would hide that library"):
        rec.export_replay(tmp_path / "torch.py")
    with pytest.raises(UsageError, match="not one of PyTorch's own"):
        with_recipe(rec, lambda text: text.replace("aten.", "mine.")).export_replay(path)
    for damage in ("{}", "[", json.dumps({"version": 1, "tensors": 2})):
        with pytest.raises(FormatError, match="damaged"):
            with_recipe(rec, lambda _, damage=damage: damage).export_replay(path)
    with pytest.raises(FormatError, match="not a Python name"):
        with_recipe(rec, lambda text: text.replace("log.", "log(); ")).export_replay(path)
    assert not path.exists()


def test_an_operators_working_space_is_neither_blamed_nor_checked(tmp_path):
    source = """
    torch.use_deterministic_algorithms(True)  # which fills it with NaN
    try:
        z = F.ctc_loss(x[:, None].log_softmax(2), torch.tensor([[1, 2, 3]]), [2], [3])
    finally:
        torch.use_deterministic_algorithms(False)
    """
    rec = with_model(source)
    assert rec.findings["message"][0].startswith("First inf: `_ctc_loss`")
    code, _ = replayed(rec, tmp_path)
    assert "result[0], original=(0, 1)" in code and "result[1]" not in code


def test_an_input_is_kept_where_autograd_saves_named_results(tmp_path):
    source = "w = torch.eye(3).requires_grad_(); torch.linalg.eigh(w * 2)[1].sum().backward()"
    _, variables = replayed(with_model(source), tmp_path)
    assert torch.equal(variables["A"], 2 * torch.eye(3))
