"""Small models for the tests of roles."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act, self.down = (
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    """It has tied weights and buffers. The modules named in `checkpointed` are checkpointed."""

    def __init__(self, width=32, depth=3, checkpointed=()):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(width, 50)
        self.head.weight = self.embed.weight
        self.checkpointed = checkpointed

    def forward(self, tokens):
        x = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            is_wrapped = f"blocks.{number}" in self.checkpointed
            x = checkpoint(block, x, use_reentrant=False) if is_wrapped else block(x)
        return self.head(self.norm(x))


def train(model, optimizer, batch=64, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        tokens = torch.randint(50, (batch, 8), device=model.head.weight.device)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()


@pytest.fixture
def own_models_only():
    """A recording counts every model of the process, so those of earlier tests are hidden."""
    import torch._dynamo  # noqa: F401  (an optimizer would import it in the recording)

    from gpudebug.libraries.torch.roles import models

    gc.freeze()
    models._HEAP = models._Heap()
    yield
    gc.unfreeze()
