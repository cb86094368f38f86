"""The innocent surroundings of a fault."""

import torch
from torch import nn

WIDTH = 8
INF, NAN = float("inf"), float("nan")


def samples(scale=1.0, rows=(), shape=(WIDTH,)):
    """Six normal samples, of which `rows` are multiplied by `scale`."""
    x = torch.randn(6, *shape)
    x[list(rows)] *= scale
    return x


class Stem(nn.Module):
    """Linear in its input, and full of decoys: exp, log, sqrt, a division, and a softmax over a -inf mask."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.spread = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("closed", torch.tensor([0.0, -INF] * (WIDTH // 2)))

    def forward(self, x):
        gate = torch.softmax(self.spread + self.closed, -1)
        variance = torch.log(1 + torch.exp(self.spread))
        return self.project(x) * (1 + gate) / torch.sqrt(variance + 1e-3)


class Host(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.stem, self.block, self.head = Stem(), block, nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(self.block(self.stem(x)))


class Supervised(nn.Module):
    """A network that holds its own criterion."""

    def __init__(self, criterion):
        super().__init__()
        self.stem, self.criterion = Stem(), criterion

    def forward(self, x, labels):
        return self.criterion(self.stem(x), labels)
