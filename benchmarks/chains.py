"""A residual stack of any depth and width, with many harmless births and one fault in a few samples."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.cache import Case, Format
from benchmarks.saving import save

OPS_PER_BLOCK = 10
OUTLIER_EVERY = 100


class Block(nn.Module):
    def __init__(self, width: int, takes_log_of_zero: bool) -> None:
        super().__init__()
        self.norm, self.inner, self.outer = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.compress = torch.log if takes_log_of_zero else torch.tanh

    def forward(self, stream: Tensor) -> Tensor:
        level = self.compress(torch.relu(self.inner(self.norm(stream)))).clamp(min=-5)
        return stream + 0.01 * torch.tanh(self.outer(torch.sigmoid(level)))


class Stack(nn.Module):
    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width, index % 2 == 0) for index in range(blocks)))

    def forward(self, features: Tensor) -> Tensor:
        return torch.log(1 + torch.exp(self.blocks(features)))  # overflows on the outliers


class Chain(NamedTuple):
    ops: int
    width: int
    samples: int
    external_data: bool = False

    def case(self, format: Format) -> Case:
        title = f"{self.ops:,} ops, {self.samples:,} × {self.width:,}"
        return Case(title, format, f"chain-{self.ops}-{self.width}-{self.samples}", self._write)

    def _write(self, format: Format, folder: Path) -> None:
        torch.manual_seed(0)
        features = torch.randn(self.samples, self.width)
        features[3::OUTLIER_EVERY, 0] = 120
        model = Stack(self.ops // OPS_PER_BLOCK, self.width)
        # The exporter's own optimiser takes over ten minutes for 10,000 ops.
        save(model, {"features": features}, format, folder, external_data=self.external_data, optimize=False)
