"""A GAN's feature-matching loss. Its mean fits in fp16, but single squares on the way pass 65504."""

from pathlib import Path

import torch
from torch import Tensor, nn

from nanhunt.examples.saving import save_batch, save_scripted, seeded


class FeatureMatching(nn.Module):
    def forward(self, fake: Tensor, real: Tensor) -> Tensor:
        gap = fake - real
        return torch.mean(gap**2)


class GeneratorStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 32))
        self.matching = FeatureMatching()

    def forward(self, noise: Tensor, images: Tensor) -> Tensor:
        fakes = self.generator(noise)
        return self.matching(self.critic(fakes), self.critic(images))


@seeded()
def write(folder: Path) -> list[Path]:
    model = GeneratorStep()
    for weight in model.critic.parameters():
        weight.data *= 28  # a critic with no spectral norm, late in training
    batch = save_batch(folder, noise=torch.randn(16, 16), images=torch.rand(16, 64) * 2 - 1)
    return [save_scripted(model, folder / "gan.pt"), batch]
