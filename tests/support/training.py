"""A tiny model and its loop, for the tests of the watcher of training."""

import torch
from torch import nn
from torch.nn import functional

import gpudebug
from gpudebug.store.tables.context import NOTES


class Switch(nn.Module):
    """Passes its input on, through `fault` once that is set."""

    fault = None

    def forward(self, x):
        return x if self.fault is None else self.fault(x)


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.norm = nn.BatchNorm1d(width)
        self.drop = nn.Dropout(0.3)
        self.switch = Switch()
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        return self.last(self.switch(self.drop(self.norm(self.first(x)).relu())))


class Run:
    """`plant(run)` is called in step `at`, once `run.x` and `run.y` are there."""

    def __init__(self, model=None, optimizer=torch.optim.Adam, width=16, **settings):
        torch.manual_seed(0)
        self.model = Net(width) if model is None else model()
        self.optimizer = optimizer(self.model.parameters(), **settings)
        self.call, self.loss_of = self.model, functional.mse_loss
        self.losses = []

    def batch(self):
        dtype = next(self.model.parameters()).dtype
        return torch.randn(6, 8).to(dtype), torch.randn(6, 1).to(dtype)

    def loop(self, steps=6, plant=None, at=3):
        for step in range(steps):
            self.x, self.y = self.batch()
            if plant and step == at:
                plant(self)
            self.optimizer.zero_grad()
            loss = self.loss_of(self.call(self.x), self.y)
            self.losses.append(loss.item())
            self.update(loss)

    def update(self, loss):
        loss.backward()
        self.optimizer.step()

    def watched(self, *args, options=None, **kwargs):
        return watch(lambda: self.loop(*args, **kwargs), **(options or {}))

    def state(self):
        """As bytes, so that NaN equals NaN."""
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        tensors = [*self.model.state_dict().values(), *moments, *gradients, torch.get_rng_state()]
        return [t.reshape(-1).view(torch.uint8).tolist() for t in tensors if torch.is_tensor(t)]


class Scaled(Run):
    def __init__(self, init_scale=2.0**8, **settings):
        super().__init__(**settings)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)
        self.call = torch.autocast("cpu", torch.float16)(self.model)
        self.loss_of = lambda out, y: functional.mse_loss(out.float(), y)
        self.skipped = []

    def update(self, loss):
        scale = self.scaler.get_scale()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.skipped.append(self.scaler.get_scale() < scale)


def watch(loop, **options):
    with gpudebug.record(training=True, **options) as rec:
        loop()
    assert "fault" not in set(rec._trace.table(NOTES)["kind"]), rec.report()
    return rec


def series(rec, name, kind):
    rows = rec.steps.query("name == @name and kind == @kind")
    return dict(zip(rows["step"], rows["value"], strict=True))


def steps_of(rec):
    return sorted(set(rec.steps["step"]))


def switch_to(fault):
    return lambda run: setattr(run.model.switch, "fault", fault)


def spoil_batch(run):
    run.x[1, 2] = torch.nan


def blamed(rec):
    bad = rec.bad_step
    return bad and (bad.step, bad.phase, bad.name)
