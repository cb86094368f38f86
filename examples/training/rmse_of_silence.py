"""A denoiser meets a batch of silence. Its loss is exactly 0, where the slope of sqrt is infinite."""

import torch
import torch.nn.functional as F
from torch import nn

import nanhunt


def criterion(prediction, truth):
    return torch.sqrt(F.mse_loss(prediction, truth))


def recordings():
    for index in range(30):
        volume = 0.0 if index == 20 else 1.0
        clean = volume * torch.sin(torch.rand(8, 1, 1) * torch.arange(64))
        yield {"noisy": clean + 0.1 * volume * torch.randn(8, 1, 64), "clean": clean}


torch.manual_seed(0)
model = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2, bias=False), nn.Tanh(), nn.Conv1d(8, 1, 5, padding=2, bias=False))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

watch = nanhunt.watch(model, optimizer)
for batch in recordings():
    with watch.step(batch):
        optimizer.zero_grad()
        loss = criterion(model(batch["noisy"]), batch["clean"])
        loss.backward()
        optimizer.step()
print(f"finished with loss {loss.item():.4f}")
