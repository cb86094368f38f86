"""Three sensor readings hold Inf, and BatchNorm spreads them to every sample."""

from pathlib import Path

import torch
from torch import Tensor, nn

from nanhunt.examples.saving import save_batch, save_scripted, seeded


class WearModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU())
        self.head = nn.Linear(32, 1)

    def forward(self, readings: Tensor) -> Tensor:
        return self.head(self.body(readings))


@seeded()
def write(folder: Path) -> list[Path]:
    readings = torch.randn(32, 12)
    target = readings.mean(dim=1, keepdim=True)
    readings[[4, 17, 26], [9, 2, 9]] = torch.inf
    return [save_scripted(WearModel(), folder / "wear.pt"), save_batch(folder, readings=readings, target=target)]
