"""A small model and its loops, as the source of cells."""

from tests.support.traced_calls import checked

MODEL = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.bn1, self.out = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
    def forward(self, x):
        return self.out(self.bn1(self.fc(x)).relu())
model, x, y = Net(), torch.randn(6, 4), torch.randint(3, (6,))
def step(optimizer, x, y=y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


def with_model(source, before="", **options):
    """`Net`, `model`, a batch `x` with labels `y`, and `step` are defined."""
    return checked(source, MODEL + before, **options)
