"""Formulas that are sound in fp32, which is their twin, and fail in a narrower type."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.parts import Host, samples

narrow = partial(block, options={"precision": "fp16"}, cure={"precision": "fp32"}, exact=True)
AMP = {"precision": "amp-fp16"}


@narrow("script", "forward", scale=1500, rows=(2,), ops="var", line="h.var")
class VarianceOverflowsSilently(nn.Module):
    """Dividing by Inf gives finite zeros. https://github.com/ml-explore/mlx/issues/4228"""

    def forward(self, h):
        return (h - h.mean(-1, keepdim=True)) / (h.var(-1, keepdim=True) + 1e-3).sqrt()


@narrow("export", "forward", scale=150, rows=(4,), ops="pow", line=".pow(3)")
class GeneralisedMeanPooling(nn.Module):
    def forward(self, h):
        cubes = h.abs().clamp(min=0.1).pow(3)
        return h.tanh() * cubes.mean(-1, keepdim=True).pow(1 / 3)


@narrow("trace", "forward", scale=1e-4, rows=(1,), ops="rsqrt", line="torch.rsqrt")
class QuietSampleUnderflowsWhenSquared(nn.Module):
    def forward(self, h):
        return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-12)


@narrow("trace", "forward", scale=2000, rows=(3,), ops="div", line="h / 0.01")
class ColdSoftmax(nn.Module):
    def forward(self, h):
        return h * 1e-3 + torch.softmax(h / 0.01, -1).amax(-1, keepdim=True)


@narrow(
    "script", "backward", scale=0, rows=(5,), ops="log", line="log", options={"precision": "fp16", "loss": "output"}
)
class LogPowerHasASlopeBeyondHalf(nn.Module):
    """The floor of 1e-6 keeps the value finite, but not its reciprocal."""

    def forward(self, h):
        return torch.log(h.square().mean(-1, keepdim=True) + 1e-6) + h


@narrow("export", "forward", scale=1, ops="mul", line="metres * metres", options={"precision": "fp16", "loss": "none"})
class AreasUnderflowSilently(nn.Module):
    def forward(self, h):
        metres = h * 1e-4
        area = metres * metres
        return area * 1e4 * 1e4


@narrow("export", "forward", scale=20, rows=(0,), ops="log1p", line="torch.log1p", options={"precision": "bf16"})
class SigmoidRoundsToOneInBfloat(nn.Module):
    def forward(self, h):
        return torch.log1p(-torch.sigmoid(h))

    def stable(self, h):
        return F.logsigmoid(-h)


@narrow("export", "forward", scale=500, rows=(2,), ops="bmm", line="torch.bmm", options=AMP)
class GramMatrixUnderAutocast(nn.Module):
    """A style loss divides the Gram matrix only after the product has overflowed."""

    def forward(self, h):
        features = h.view(-1, 2, 4)
        gram = torch.bmm(features, features.transpose(1, 2)) / 4096
        return gram.flatten(1).repeat(1, 2)


@narrow("script", "forward", scale=1, ops="masked_fill", line="masked_fill", options=AMP)
class FillBeyondHalfUnderAutocast(nn.Module):
    """https://github.com/NVIDIA/apex/issues/1052"""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 8)
        self.register_buffer("hidden", torch.arange(8) > 5)

    def forward(self, h):
        return h * self.score(h).masked_fill(self.hidden, -1e9).softmax(-1)


@case("trace", "backward", options=AMP | {"loss": "mse", "loss_scale": 2.0**22}, cure={"loss_scale": 128.0})
def loss_scale_too_high():
    return Host(nn.GELU()), {"x": samples(), "target": samples(shape=(3,))}
