"""`by_role()` on real training, against sizes that are worked out without gpudebug."""

import contextlib
import copy
import gc
import pickle
import traceback
import warnings
import weakref
from collections import Counter

import pytest

import gpudebug

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.support.role_models import Block, Net, own_models_only, train  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("own_models_only")


def split(rec, role, moment="end_bytes"):
    """Bytes by module. It checks too that the table adds up, and that nothing went wrong."""
    table, summary = rec.by_role(), rec.summary().query("allocator == 'torch'")
    for column in ("peak_bytes", "end_bytes"):
        assert table[column].sum() == summary[column].sum()
    assert "internal_error" not in set(rec.findings["kind"]), rec.report()
    rows = table[(table["role"] == role) & (table[moment] > 0)]
    return dict(zip(rows["module"], rows[moment], strict=True))


def sizes(named, title="model"):
    found = Counter()
    for name, tensor in named:
        found[name.rpartition(".")[0] or title] += tensor.nbytes
    return dict(found)


def weights(model):
    return sizes([*model.named_parameters(), *model.named_buffers()])


def state(model, optimizer):
    named = model.named_parameters()
    return sizes((name, x) for name, p in named for x in optimizer.state[p].values())


@pytest.mark.parametrize("built", ["before", "inside", "and trained before"])
def test_parameters_gradients_and_state_are_exact(built, tmp_path):
    def build():
        model = Net()
        return model, torch.optim.Adam(model.parameters())

    if built != "inside":
        model, optimizer = build()
    if built == "and trained before":
        train(model, optimizer)
    with gpudebug.record() as rec:
        if built == "inside":
            model, optimizer = build()
        train(model, optimizer)
    assert model.head.weight is model.embed.weight
    for each in (rec, gpudebug.load(rec.save(tmp_path / "run.gpudebug"))):
        assert (
            split(each, "parameters") == split(each, "parameters", "peak_bytes") == weights(model)
        )
        assert split(each, "optimizer") == state(model, optimizer)
        assert split(each, "gradients") == sizes(model.named_parameters())
    columns = "worker device allocator memory role module peak_bytes end_bytes"
    assert list(rec.by_role()) == columns.split()


@pytest.mark.parametrize("options", [{}, {"training": True}, {"tensors": True}])
def test_gradients_at_the_peak_are_known_though_all_is_gone_by_the_end(options):
    def run():
        model = Net(width=128)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        train(model, optimizer, batch=1)
        return sizes(model.named_parameters()), weights(model), state(model, optimizer)

    with gpudebug.record(**options) as rec:
        gradients, parameters, moments = run()
        gc.collect(1)
    assert split(rec, "gradients", "peak_bytes") == gradients
    assert split(rec, "parameters", "peak_bytes") == parameters
    assert split(rec, "optimizer", "peak_bytes") == moments
    assert not split(rec, "gradients")
    assert ("whose peak came in the optimizer's step" in rec.report()) == (not options)


@pytest.mark.parametrize("autocast", [False, True])
def test_activations_are_what_autograd_saves_layer_by_layer(autocast):
    model, x = nn.Sequential(Block(32), Block(32), Block(32)), torch.randn(512, 32)
    known = {each.untyped_storage().data_ptr() for each in (x, *model.state_dict().values())}
    saved = {}

    def pack(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in known:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def forward():
        with torch.autocast("cpu", enabled=autocast):
            return model(x).sum()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    with gpudebug.record() as rec:
        loss = forward()
        ballast = torch.empty(1 << 20)  # so that the peak comes here
        del ballast
        loss.backward()
    found = split(rec, "activations", "peak_bytes")
    assert sum(found.values()) == sum(saved.values())
    item = 2 if autocast else 4
    assert found["1.act"] == found["2.act"] == 512 * 128 * item
    assert not split(rec, "activations")


def test_accumulated_gradients_count_once():
    model = Net()
    with gpudebug.record() as rec:
        for _ in range(3):
            model(torch.randint(50, (64, 8))).sum().backward()
        model.zero_grad()
    assert split(rec, "gradients", "peak_bytes") == sizes(model.named_parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_computes_again_belongs_to_its_layer(reentrant):
    model, x = nn.ModuleList([Block(32), Block(32)]), torch.randn(512, 32, requires_grad=True)
    with gpudebug.record() as rec:
        y = x
        for block in model:
            y = checkpoint(block, y, use_reentrant=reentrant)
        y.sum().backward()
    assert "whose peak came in a backward pass" in rec.report()
    assert {"0.up", "1.up"} & set(split(rec, "activations", "peak_bytes"))
    assert split(rec, "gradients") == sizes(model.named_parameters())
    assert "checkpoint" not in "".join(rec.findings["next_step"])


def test_models_that_share_names_get_those_of_their_variables():
    teacher = nn.Sequential(nn.Linear(8, 8)).requires_grad_(False)
    holder = {"idle": [nn.ModuleDict({"own": nn.Linear(8, 2)})]}
    with gpudebug.record() as rec:
        student = copy.deepcopy(teacher).requires_grad_(True)
        nn.MSELoss()(student(torch.ones(8)), teacher[:1](torch.ones(8))).backward()
    assert split(rec, "parameters") == {"teacher.0": 288, "student.0": 288, "own": 72}
    assert split(rec, "gradients") == {"student.0": 288}
    assert holder


def test_tensors_that_are_trained_without_a_module():
    with gpudebug.record() as rec:
        w = torch.randn(100, 10, requires_grad=True)
        (torch.ones(5, 100) @ w).sum().backward()
    assert split(rec, "parameters") == split(rec, "gradients") == {"": 4000}
    with gpudebug.record() as rec:
        optimizer = torch.optim.SGD([w], momentum=0.9)
        optimizer.step()
    assert (
        split(rec, "parameters") == split(rec, "optimizer") == split(rec, "gradients") == {"": 4000}
    )


def test_state_that_covers_all_parameters_is_not_the_first_layers():
    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(8)).square().sum()).backward()
        return loss

    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))
    for path in ("", "1"):
        with gpudebug.record() as rec:
            optimizer = torch.optim.LBFGS(model.get_submodule(path).parameters(), max_iter=3)
            optimizer.step(closure)
        assert list(split(rec, "optimizer")) == [path or "model"]

    model.requires_grad_(False)[0].weight.requires_grad_()
    with gpudebug.record() as rec:
        optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
        optimizer.step(closure)
    assert list(split(rec, "optimizer")) == ["0"]


def test_odd_parameters():
    with gpudebug.record() as rec:
        model = nn.Sequential(
            nn.Embedding(100, 8, sparse=True), nn.LazyLinear(4), nn.Linear(4, 4, device="meta")
        )
        model[:2](torch.tensor([1, 2, 3])).sum().backward()
        flat = nn.ModuleDict({"pair": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))})
        nn.utils.vector_to_parameters(torch.ones(40), flat.parameters())
    assert split(rec, "parameters") == {"0": 3200, "1": 144, "pair": 160}
    assert split(rec, "gradients")["0"] >= 3 * 8 * 4


def test_a_replica_has_its_originals_name():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    with gpudebug.record() as rec:
        kept = model[1]._replicate_for_data_parallel()(torch.ones(100))
    assert split(rec, "activations") == {"1": kept.nbytes}


def test_a_folded_run_is_exact_at_a_late_peak():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(40)))
    with gpudebug.record(max_disk_bytes="2MiB") as rec:
        for step in range(150):
            model.zero_grad()
            model(torch.ones(1, 16)).sum().backward()
            torch.empty(100_000 * (step == 140))
    assert "folded" in set(rec.findings["kind"]) and "only at the peak" in rec.report()
    expected = sizes(model.named_parameters())
    assert split(rec, "gradients", "peak_bytes") == split(rec, "gradients") == expected


def test_nested_and_running_recordings():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    with gpudebug.record() as outer:
        with gpudebug.record() as inner:
            train(model, optimizer)
        assert split(outer, "optimizer") == state(model, optimizer)
        train(model, optimizer)
    for rec in (inner, outer):
        assert split(rec, "parameters") == weights(model)
        assert "blocks.1.act" in split(rec, "activations", "peak_bytes")


def test_compiled_code_is_not_compiled_again_and_counts_under_its_model(compiler):
    from torch._dynamo.testing import CompileCounterWithBackend

    model, backend = nn.Sequential(Block(8), Block(8)), CompileCounterWithBackend("aot_eager")
    compiled, x = torch.compile(model, backend=backend, fullgraph=True), torch.randn(999, 8)
    compiled(x).sum().backward()
    with gpudebug.record() as rec:
        compiled(x).sum().backward()
    assert backend.frame_count == 1
    assert split(rec, "gradients") == sizes(model.named_parameters())
    assert split(rec, "activations", "peak_bytes")["model"] >= 2 * 999 * 32 * 4


def test_code_without_a_model_hears_nothing_of_roles():
    idle = Net()
    with gpudebug.record() as rec:
        bytearray(10)
    assert rec.by_role().empty and rec.summary().empty
    del idle
    with gpudebug.record() as rec:
        torch.ones(1000, 1000).sum()
    assert set(rec.by_role()["role"]) == {"other"} and "By role" not in rec.report()


def test_code_that_does_not_train_gets_no_advice_on_training():
    model = nn.Linear(1024, 1024)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    with gpudebug.record() as inference, torch.no_grad():
        model(torch.ones(8, 1024))
    with gpudebug.record() as no_model:
        torch.ones(1 << 22)
    assert "if training is over" in inference.report() and "Next:" not in no_model.report()


def test_the_model_and_its_calls_are_unchanged():
    def observe():
        model = nn.Sequential(nn.Linear(4, 4), nn.Softmax())
        with warnings.catch_warnings(record=True, action="always") as caught:
            model(torch.ones(1, 4)).sum().backward()
        with pytest.raises(RuntimeError) as raised:
            model(torch.ones(1, 5))
        frames = [frame.name for frame in traceback.extract_tb(raised.tb)]
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(4)))
        facts = sorted(vars(model)), model._compiled_call_impl, len(pickle.dumps(model[1]))
        gone = weakref.ref(model)
        del model, raised
        return [(w.filename, w.lineno) for w in caught], frames, facts, gone()

    patched = vars(nn.Module)["_compiled_call_impl"], torch.autograd._engine_run_backward
    plain = observe()
    with gpudebug.record():
        assert observe() == plain
    assert (vars(nn.Module)["_compiled_call_impl"], torch.autograd._engine_run_backward) == patched


def test_a_warning_names_the_same_line_of_the_users_at_every_stacklevel():
    class Loud(nn.Linear):
        def forward(self, x):
            for level in range(1, 9):
                warnings.warn("deprecated", stacklevel=level)

    def places():
        with warnings.catch_warnings(record=True, action="always") as caught:
            nn.Sequential(Loud(1, 1))(None)
        return [(w.filename, w.filename == __file__ and w.lineno) for w in caught]

    found = []
    for watch in (contextlib.nullcontext, gpudebug.record):
        with watch():
            found.append(places())
    assert found[0] == found[1] and len(found[0]) == 8


def test_tied_weights_in_a_mapped_file(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False))
        model[1].weight = model[0].weight
        return model

    torch.save(build(), tmp_path / "model.pt")
    with gpudebug.record() as rec:
        model = torch.load(tmp_path / "model.pt", mmap=True, weights_only=False)
        model(torch.tensor([1, 2, 3])).sum().backward()
    assert split(rec, "parameters") == split(rec, "gradients") == {"0": 1 << 20}
    assert sum(split(rec, "activations", "peak_bytes").values()) < 1 << 16
    assert "MiB are about to be added to gradients" in rec.report()


def test_weights_that_are_numpys_are_said_to_be_missing():
    with gpudebug.record() as rec:
        model = nn.Linear(1024, 512)
        model.weight.data = torch.from_numpy(model.weight.detach().numpy().copy())
        model(torch.ones(1024)).sum().backward()
    assert "lacks 2.0 MiB of parameters" in rec.report()


def test_a_cell_that_only_frees_a_tensor_hears_of_no_missing_weights():
    model = nn.Linear(1024, 512)
    y = model(torch.ones(1024))
    with gpudebug.record() as rec:
        del y
    assert "lacks" not in rec.report()


def test_an_idle_model_adds_no_table_to_another_answer():
    model = nn.Linear(1024, 512)
    model(torch.ones(1024)).sum().backward()
    with pytest.raises(gpudebug.DeviceAssertError), gpudebug.record(check=True) as rec:
        nn.functional.cross_entropy(torch.ones(2, 10), torch.tensor([1, 10]))
    assert "label 10" in rec.report() and "By role" not in rec.report()


def test_a_fault_of_ours_is_a_note(monkeypatch):
    from gpudebug.libraries.torch.roles import watcher

    model = nn.Linear(4, 4)
    with gpudebug.record() as rec:
        monkeypatch.setattr(watcher, "_gradients", None)
        model(torch.ones(4)).sum().backward()
        monkeypatch.undo()
    assert model.bias.grad.tolist() == [1] * 4
    assert "Telling the roles of PyTorch's memory failed: TypeError" in rec.report()


@pytest.mark.examples
def test_a_cell_names_its_models_from_the_namespace(kernel):
    kernel.ok("import torch; from torch import nn; first = nn.Linear(8, 8)")
    kernel.ok("%%trace_alloc -o rec\nsecond = nn.Linear(4, 4)\ndata = torch.ones(100)")
    kernel.ok(
        "found = {(x.role, x.module): x.end_bytes for x in rec.by_role().itertuples()}\n"
        "assert found['parameters', 'first'] == 288 and found['parameters', 'second'] == 80, found"
    )


@pytest.mark.examples
def test_hugging_faces_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=3, n_embd=32, n_head=2, vocab_size=50, n_positions=64)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (64, 64))]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, gradient_accumulation_steps=2, use_cpu=True, save_strategy="no"
    )
    with gpudebug.record() as rec:
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
    assert split(rec, "parameters") == weights(model)
    assert split(rec, "optimizer") == state(model, trainer.optimizer)
    assert split(rec, "gradients", "peak_bytes") == sizes(model.named_parameters())
    assert "checkpoint `transformer.h.0` to `transformer.h.2`" in rec.report()


@pytest.mark.gpu
def test_on_a_gpu():
    model = Net().cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with gpudebug.record() as rec:
        train(model, optimizer, batch=256)
    assert split(rec, "parameters") == weights(model)
    assert split(rec, "optimizer") == state(model, optimizer)
    assert split(rec, "gradients") == sizes(model.named_parameters())
    assert split(rec, "activations", "peak_bytes")["blocks.0.act"] == 256 * 8 * 128 * 4
