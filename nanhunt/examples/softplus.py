"""A hand-written softplus overflows. Its Inf is patched afterwards, which hides it from all but the gradients."""

from pathlib import Path

import torch
from torch import Tensor, nn

from nanhunt.examples.saving import save_batch, seeded


class SmoothRelu(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        smooth = torch.log(1 + torch.exp(hidden))
        return torch.where(torch.isinf(smooth), hidden, smooth)


class DemandModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(6, 16)
        self.activation = SmoothRelu()
        self.head = nn.Linear(16, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.activation(self.hidden(features)))


@seeded()
def write(folder: Path) -> list[Path]:
    model, features = DemandModel(), torch.randn(16, 6)
    features[:, 0] = 20 * torch.rand(16)  # a count that nobody normalised
    features[[3, 11], 0] = torch.tensor([41.0, 36.0])
    model.hidden.weight.data[7, 0] = 3.0  # the unit that has learnt to follow it
    path = folder / "demand.pt2"
    torch.export.save(torch.export.export(model, (features,)), path)
    return [path, save_batch(folder, features=features)]
