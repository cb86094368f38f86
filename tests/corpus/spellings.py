"""Known unstable patterns, spelled as people spell them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.parts import WIDTH, Host, Stem, samples


@block("script", "forward", scale=300, rows=(2,), ops="exp", line="h.exp()", exact=True)
class MishInPlace(nn.Module):
    """tanh absorbs the Inf, so only the gradients show it."""

    def forward(self, h):
        return h * h.exp().add(1).log_().tanh()

    def stable(self, h):
        return F.mish(h)


@block("export", "forward", scale=200, rows=(1, 4), ops="exp", line="torch.exp", exact=True)
class RouterSharesItsPartitionSum(nn.Module):
    """One sum of exps serves both a softmax, by reciprocal, and a z-loss."""

    def forward(self, h):
        weights = torch.exp(h / 0.5)
        total = weights.sum(-1, keepdim=True)
        return total.reciprocal() * weights + 0.01 * total.log()

    def stable(self, h):
        return (h / 0.5).softmax(-1) + 0.01 * (h / 0.5).logsumexp(-1, keepdim=True)


@block("trace", "forward", scale=400, rows=(3,), ops="log", line="torch.log", exact=True)
class LogSoftmaxAcrossReshapes(nn.Module):
    def forward(self, h):
        groups = h.view(-1, 2, 4).transpose(1, 2).softmax(1)
        return torch.log(groups.transpose(1, 2).reshape(-1, 8).float())

    def stable(self, h):
        return h.view(-1, 2, 4).log_softmax(2).flatten(1)


@block("script", "forward", scale=60, rows=(5,), ops="log", line="(-real + 1)", exact=True)
class SigmoidInAnotherModule(nn.Module):
    """A discriminator ends in nn.Sigmoid, and its caller takes the log of the complement."""

    def __init__(self):
        super().__init__()
        self.judge = nn.Sequential(nn.LeakyReLU(0.2), nn.Sigmoid())

    def forward(self, h):
        real = self.judge(h)
        return (-real + 1).log()

    def stable(self, h):
        return F.logsigmoid(-self.judge[0](h))


@block("export", "forward", scale=300, rows=(0,), ops="exp", line="torch.exp", exact=True)
class SwishByDivision(nn.Module):
    def forward(self, h):
        return h / (torch.exp(-1.702 * h) + 1)

    def stable(self, h):
        return h * torch.sigmoid(1.702 * h)


def log_slope(action, limit: float):
    return torch.log(limit * (1 - action * action))


@block("trace", "forward", scale=40, rows=(1,), ops="log", line="torch.log(limit", exact=True)
class ScaledSquashInAHelper(nn.Module):
    """The Jacobian of a tanh policy, with the action's limit inside the log."""

    def forward(self, h):
        action = torch.tanh(h)
        return 2 * action - log_slope(action, 2.0)

    def stable(self, h):
        return 2 * h.tanh() - math.log(2) - 2 * (math.log(2) - h - F.softplus(-2 * h))


@block("script", "forward", scale=300, rows=(4,), ops="exp", line="torch.exp", exact=True)
class LogCoshFromExps(nn.Module):
    def forward(self, h):
        return torch.log(0.5 * (torch.exp(h) + torch.exp(-h)))

    def stable(self, h):
        return torch.logaddexp(h, -h) - math.log(2)


@block("export", "forward", scale=300, rows=(2,), ops="expm1", line="torch.expm1", exact=True)
class InverseSoftplusByExpm1(nn.Module):
    def forward(self, h):
        return torch.log(torch.expm1(h.abs() + 0.5))

    def stable(self, h):
        return h.abs() + 0.5 + torch.log(-torch.expm1(-h.abs() - 0.5))


@block("trace", "forward", scale=25, rows=(3,), ops="log", line="cdf.log()", exact=True)
class ProbitTail(nn.Module):
    def forward(self, h):
        cdf = (torch.erf(h * math.sqrt(0.5)) + 1) / 2
        return cdf.log()

    def stable(self, h):
        return torch.special.log_ndtr(h.double()).float()


@block("script", "forward", scale=1e5, rows=(1,), ops="log", line="torch.log", exact=True)
class AsinhByHand(nn.Module):
    def forward(self, h):
        hypotenuse = (1 + h.square()) ** 0.5
        return torch.log(hypotenuse + h)

    def stable(self, h):
        return torch.asinh(h)


@block("export", "forward", scale=300, rows=(5,), ops="exp", line="torch.where", exact=True)
class EluOverflowsOnTheUnusedSide(nn.Module):
    def forward(self, h):
        return torch.where(h > 0, h, 1.5 * (h.exp() - 1))

    def stable(self, h):
        return F.elu(h, 1.5)


@block("script", "forward", scale=0, rows=(0, 3), ops="div", line="torch.sin", exact=True)
class SincFilterAtItsCentre(nn.Module):
    def forward(self, h):
        return torch.sin(math.pi * h) / (h * math.pi)

    def stable(self, h):
        return torch.sinc(h)


@block("trace", "backward", scale=0, rows=(2,), ops="sqrt", line="torch.sqrt")
class SignedRootOfBilinearPooling(nn.Module):
    def forward(self, h):
        return torch.sign(h) * torch.sqrt(torch.abs(h))

    def stable(self, h):
        return h.sign() * (h.abs() + 1e-12).sqrt()


@block("export", "forward", scale=40, rows=(4,), ops="div", line="new / old", exact=True)
class RatioOfVanishingDensities(nn.Module):
    def forward(self, h):
        new = torch.exp(-0.5 * h**2)
        old = torch.exp(-0.5 * (h - 0.02) ** 2)
        return new / old

    def stable(self, h):
        return torch.exp(0.0002 - 0.02 * h)


@block("script", "forward", scale=1e4, rows=(3,), ops="log", line="torch.log", exact=True)
class LikelihoodAsAProduct(nn.Module):
    def forward(self, h):
        joint = torch.prod(1 / (1 + h * h), dim=1)
        return torch.log(joint.unsqueeze(1)) + h.tanh()

    def stable(self, h):
        return h.tanh() - torch.log1p(h * h).sum(1, keepdim=True)


@block("export", "forward", scale=0, rows=(1,), ops="rsqrt", line="rsqrt()")
class CapsuleSquashOfNothing(nn.Module):
    def forward(self, h):
        energy = h.pow(2).sum(-1, keepdim=True)
        return energy / (1 + energy) * h * energy.rsqrt()

    def stable(self, h):
        length = h.norm(dim=-1, keepdim=True)
        return h * length / (1 + length**2)


@block("trace", "forward", scale=60, rows=(2,), ops="exp", line="torch.exp", exact=True)
class DecayMaskedAfterTheExp(nn.Module):
    """A state-space layer exponentiates all differences of log-decay, and then keeps the causal half."""

    def gaps(self, h):
        decay = -h.abs().cumsum(-1)
        return decay[:, :, None] - decay[:, None, :]

    def forward(self, h):
        mixing = torch.exp(self.gaps(h)) * torch.ones(WIDTH, WIDTH).tril()
        return (mixing @ h.tanh()[..., None]).squeeze(-1)

    def stable(self, h):
        return (self.gaps(h).tril().exp().tril() @ h.tanh()[..., None]).squeeze(-1)


class SmoothRelu(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        return h + torch.log1p(torch.exp(5 * self.mix(h))) / 5

    def stable(self, h):
        return h + F.softplus(self.mix(h), beta=5)


@case("script", "forward", ops="exp", place="block.0", line="torch.log1p", rows=(4,), exact=True)
def same_fault_in_six_layers():
    return Host(nn.Sequential(*(SmoothRelu() for _ in range(6)))), {"x": samples(300, (4,))}


@block("export", "backward", scale=0, rows=(5,), ops="pow", line="** 0.5", exact=True)
class StandardDeviationOfAFlatSample(nn.Module):
    """Statistics pooling, with the root spelled as a power."""

    def forward(self, h):
        centred = h - h.mean(-1, keepdim=True)
        return h + (centred * centred).mean(-1, keepdim=True) ** 0.5

    def stable(self, h):
        return h + (h - h.mean(-1, keepdim=True)).norm(dim=-1, keepdim=True) / math.sqrt(WIDTH)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Stem()

    def forward(self, x):
        h = self.stem(x)
        return {"radius": (h * h).sum(-1).sqrt(), "penalty": torch.cosh(h).log()}

    def stable(self, x):
        h = self.stem(x)
        return {"radius": h.norm(dim=-1), "penalty": torch.logaddexp(h, -h) - math.log(2)}


@case("trace", "forward", ops="cosh", line="torch.cosh", rows=(1,), later_rows=(4,), exact=True)
def two_faults_in_a_dict_of_outputs():
    """cosh overflows for one sample; the root before it breaks only later, in another's gradients."""
    x = samples(300, (1,))
    x[4] = 0
    return TwoHeads(), {"x": x}


class Evidence(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Stem()

    def forward(self, views: list[torch.Tensor], prior: torch.Tensor | None = None):
        total = self.stem(views[0]) if prior is None else prior
        for view in views[1:]:
            total = torch.log(total.exp() + self.stem(view).exp())
        return total, total.argmax(-1)

    def stable(self, views):
        total = torch.stack([self.stem(view) for view in views]).logsumexp(0)
        return total, total.argmax(-1)


@case("script", "forward", ops="exp", line="total.exp()", rows=(2,), exact=True)
def logaddexp_over_a_list_input():
    """The third of four views overflows, in the second turn of a loop. The optional input is left out."""
    return Evidence(), {"views": [samples(), samples(), samples(300, (2,)), samples()]}
