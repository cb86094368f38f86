"""Ops that the catalogue does not list, and ops that raise over a value."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.parts import WIDTH, Supervised, samples


@block("script", "forward", scale=500, rows=(1,), ops="lgamma", line="torch.lgamma")
class LgammaOfAVanishedConcentration(nn.Module):
    def forward(self, h):
        return torch.lgamma(F.softplus(h))

    def stable(self, h):
        return torch.lgamma(F.softplus(h).clamp_min(1e-6))


@block("export", "forward", scale=60, rows=(3,), ops="erfinv", line="torch.erfinv")
class GaussianisingASaturatedRank(nn.Module):
    def forward(self, h):
        return torch.erfinv(2 * torch.sigmoid(h) - 1) * 2**0.5

    def stable(self, h):
        return torch.erfinv((2 * torch.sigmoid(h) - 1).clamp(-0.999999, 0.999999)) * 2**0.5


@block("trace", "forward", scale=30, rows=(0, 5), ops="logit", line="torch.logit")
class LogitOfAClippedBox(nn.Module):
    def forward(self, h):
        return torch.logit((0.5 + 0.1 * h).clamp(0, 1))

    def stable(self, h):
        return torch.logit((0.5 + 0.1 * h).clamp(0, 1), eps=1e-6)


@block("script", "backward", scale=1e-20, rows=(2,), ops="atan2", line="torch.atan2")
class PhaseOfNearSilence(nn.Module):
    """The slope divides by a subnormal. https://github.com/pytorch/pytorch/issues/98276"""

    def forward(self, h):
        return torch.atan2(h, h.roll(1, -1))

    def stable(self, h):
        return torch.atan2(h, h.roll(1, -1) + 1e-10)


@block("export", "backward", scale=0, rows=(4,), ops="pow", line=".pow(1 / 3)")
class CubicNormOfZero(nn.Module):
    def forward(self, h):
        cubes = h.abs().pow(3).sum(-1, keepdim=True)
        return h - cubes.pow(1 / 3)

    def stable(self, h):
        return h - h.norm(p=3, dim=-1, keepdim=True)


@block("trace", "forward", scale=1e6, rows=(1,), ops="cumprod", line="torch.cumprod")
class CompoundedGrowth(nn.Module):
    def forward(self, h):
        growth = torch.cumprod(1 + h.abs(), -1)
        return growth / growth[:, -1:]

    def stable(self, h):
        growth = torch.log1p(h.abs()).cumsum(-1)
        return (growth - growth[:, -1:]).exp()


@block("script", "forward", scale=0, rows=(3,), ops="fmod", line="torch.fmod")
class WrappingByAZeroPeriod(nn.Module):
    def forward(self, h):
        return torch.fmod(h, h.abs().mean(-1, keepdim=True))

    def stable(self, h):
        return torch.fmod(h, h.abs().mean(-1, keepdim=True).clamp_min(1e-6))


@block("export", "backward", scale=30, rows=(5,), ops="pow", line="self.power")
class LearntExponentOnANegativeBase(nn.Module):
    """At exactly 2 the value is fine, but the exponent's gradient takes the log of the base."""

    def __init__(self):
        super().__init__()
        self.power = nn.Parameter(torch.tensor(2.0))

    def forward(self, h):
        return (h + 4) ** self.power

    def stable(self, h):
        return (h + 4).abs().pow(self.power)


@block("trace", "backward", scale=0, rows=(0,), ops="acosh", line="torch.acosh")
class HyperbolicDistanceAtTheOrigin(nn.Module):
    def forward(self, h):
        return h + torch.acosh(1 + 2 * h.square().sum(-1, keepdim=True))

    def stable(self, h):
        return h + 2 * torch.asinh(h.norm(dim=-1, keepdim=True))


def scatter_matrix(h):
    return torch.diag_embed(h * h + h.abs()) + 0.1 * h.unsqueeze(2) * h.unsqueeze(1)


@block("script", "backward", scale=0, rows=(2,), ops="linalg_eigh", line="torch.linalg.eigh")
class WhiteningWithEqualEigenvalues(nn.Module):
    def forward(self, h):
        values, vectors = torch.linalg.eigh(scatter_matrix(h))
        return ((vectors * (values + 1).rsqrt().unsqueeze(1)) @ vectors.mT).sum(-1)

    def stable(self, h):
        values, vectors = torch.linalg.eigh(scatter_matrix(h) + torch.diag(torch.arange(WIDTH) * 1e-6))
        return ((vectors * (values + 1).rsqrt().unsqueeze(1)) @ vectors.mT).sum(-1)


@block("export", "forward", scale=0, rows=(4,), ops="linalg_inv inverse", line="torch.linalg.inv")
class InverseOfASingularScatter(nn.Module):
    def forward(self, h):
        return (torch.linalg.inv(scatter_matrix(h)) @ h.unsqueeze(2)).squeeze(2)

    def stable(self, h):
        return torch.linalg.solve(scatter_matrix(h) + 1e-7 * torch.eye(WIDTH), h)


@block("script", "forward", scale=0, rows=(1,), ops="linalg_cholesky", line="torch.linalg.cholesky")
class CholeskyOfCoincidentPoints(nn.Module):
    """A Gaussian process on four points, whose kernel is all ones when they coincide."""

    def kernel(self, h):
        points = h.view(-1, 4, 2)
        return torch.exp(-4 * (points.unsqueeze(1) - points.unsqueeze(2)).square().sum(-1))

    def forward(self, h):
        return (torch.linalg.cholesky(self.kernel(h)) @ h.view(-1, 4, 2)).flatten(1)

    def stable(self, h):
        return (torch.linalg.cholesky(self.kernel(h) + 1e-5 * torch.eye(4)) @ h.view(-1, 4, 2)).flatten(1)


@block("script", "forward", scale=0, rows=(3,), ops="multinomial", line="torch.multinomial")
class SamplingFromNoMass(nn.Module):
    """https://github.com/YehLi/xmodaler/issues/48"""

    def forward(self, h):
        return h + h.gather(1, torch.multinomial(h.abs(), 1))

    def stable(self, h):
        return h + h.gather(1, torch.multinomial(h.abs() + 1e-12, 1))


class MixtureBce(nn.Module):
    def forward(self, h, labels):
        return F.binary_cross_entropy(0.55 * h.sigmoid() + 0.5 * (h / 2).sigmoid(), labels)

    def stable(self, h, labels):
        return F.binary_cross_entropy((0.55 * h.sigmoid() + 0.5 * (h / 2).sigmoid()).clamp(1e-6, 1 - 1e-6), labels)


@case("export", "forward", ops="binary_cross_entropy", place="criterion", line="F.binary_cross_entropy", rows=(2,))
def bce_of_a_mixture_above_one():
    return Supervised(MixtureBce()), {"x": samples(20, (2,)), "labels": torch.rand(6, WIDTH).round()}


class Focal(nn.Module):
    def forward(self, h, labels):
        surprise = F.cross_entropy(h, labels, reduction="none")
        return ((1 - torch.exp(-surprise)) ** 0.5 * surprise).mean()

    def stable(self, h, labels):
        surprise = F.cross_entropy(h, labels, reduction="none")
        return ((1 - torch.exp(-surprise)).clamp_min(1e-12) ** 0.5 * surprise).mean()


@case("trace", "backward", ops="pow", place="criterion", line="** 0.5", rows=(4,))
def focal_loss_with_gamma_below_one():
    """One sample is classified with certainty. https://github.com/kornia/kornia/issues/918"""
    model, x = Supervised(Focal()), samples(300, (4,))
    return model, {"x": x, "labels": model.stem(x).argmax(-1)}
