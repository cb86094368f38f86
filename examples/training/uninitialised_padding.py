"""The padding of short clips is never written. It holds whatever was in memory, which differs between devices."""

import torch
import torch.nn.functional as F
from torch import nn

import nanhunt

# Raw memory is often harmless by luck. This fills it with NaN, so that the example fails on every machine.
torch.use_deterministic_algorithms(True, warn_only=True)


def spectra(audio, lengths):
    frames = torch.empty(len(audio), 12, 17)
    for row, length in enumerate(lengths):
        frames[row, :length] = torch.fft.rfft(audio[row, :length]).abs()
    return frames


def clips():
    for index in range(30):
        lengths = [12, 12, 7 if index >= 14 else 12, 12]
        yield {"audio": torch.randn(4, 12, 32), "lengths": lengths, "word": torch.randint(5, (4,))}


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(17, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 5))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

watch = nanhunt.watch(model, optimizer)
for batch in clips():
    with watch.step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(spectra(batch["audio"], batch["lengths"])).mean(1), batch["word"])
        loss.backward()
        optimizer.step()
print(f"finished with loss {loss.item():.4f}")
