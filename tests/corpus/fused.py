"""Faults inside one call: attention, norms and losses."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.parts import INF, WIDTH, Stem, Supervised, samples


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.attention = Stem(), nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.register_buffer("future", torch.ones(4, 4, dtype=torch.bool).triu(1))

    def forward(self, x, padding):
        h = self.stem(x)
        return h + self.attention(h, h, h, key_padding_mask=padding, attn_mask=self.future)[0]

    def stable(self, x, padding):
        h = self.stem(x)
        return h + self.attention(h, h, h, key_padding_mask=padding, attn_mask=self.future, need_weights=False)[0]


def left_padded():
    padding = torch.zeros(6, 4, dtype=torch.bool)
    padding[1, 0] = padding[4, :2] = padding[2, 3] = True
    return Reader(), {"x": samples(shape=(4, WIDTH)), "padding": padding}


LEFT_PADDED = {"ops": "softmax", "place": "attention", "line": "self.attention(", "rows": (1, 4)}


@case("script", "forward", **LEFT_PADDED)
def left_padding_under_a_causal_mask_scripted():
    """The first queries see no key; padding on the right is fine. https://github.com/pytorch/pytorch/issues/41508"""
    return left_padded()


@case("export", "forward", **LEFT_PADDED)
def left_padding_under_a_causal_mask_exported():
    return left_padded()


@block("export", "forward", scale=1e20, rows=(3,), ops="scaled_dot_product_attention", line="F.scaled_dot")
class FusedAttentionScoresOverflow(nn.Module):
    def forward(self, h):
        tokens = h.view(-1, 1, 4, 2)
        return F.scaled_dot_product_attention(tokens, tokens, tokens.tanh(), is_causal=True).flatten(1)

    def stable(self, h):
        tokens = h.view(-1, 1, 4, 2).clamp(-100, 100)
        return F.scaled_dot_product_attention(tokens, tokens, tokens.tanh(), is_causal=True).flatten(1)


@block("trace", "forward", scale=0, rows=(5,), ops="layer_norm", place="block.norm", line="self.norm(h)")
class LayerNormWithoutEpsilon(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps=0.0)

    def forward(self, h):
        return F.gelu(self.norm(h))

    def stable(self, h):
        return F.gelu(F.layer_norm(h, (WIDTH,), self.norm.weight, self.norm.bias, 1e-6))


@block("script", "forward", scale=1, rows=(), ops="_weight_norm", line="torch._weight_norm")
class WeightNormOfAPrunedUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.direction = nn.Parameter(torch.randn(WIDTH, WIDTH).index_fill(0, torch.tensor(2), 0))
        self.length = nn.Parameter(torch.ones(WIDTH, 1))

    def forward(self, h):
        return F.linear(h, torch._weight_norm(self.direction, self.length, 0))

    def stable(self, h):
        return F.linear(h, F.normalize(self.direction, eps=1e-6) * self.length)


class Counts(nn.Module):
    def forward(self, h, labels):
        return F.poisson_nll_loss(h, labels)

    def stable(self, h, labels):
        return F.poisson_nll_loss(h.clamp(max=30), labels)


@case("trace", "forward", ops="poisson_nll_loss", place="criterion", line="F.poisson_nll_loss", rows=(0,))
def poisson_loss_of_a_huge_log_rate():
    return Supervised(Counts()), {"x": samples(300, (0,)), "labels": torch.randint(5, (6, WIDTH)).float()}


def legal_moves(rows):
    legal = torch.ones(6, WIDTH, dtype=torch.bool)
    legal[list(rows), 5:] = False
    return legal


class Distil(nn.Module):
    def forward(self, h, legal):
        student = h.masked_fill(~legal, -INF).log_softmax(-1)
        return F.kl_div(student, legal / legal.sum(-1, keepdim=True), reduction="batchmean")

    def stable(self, h, legal):
        student = h.masked_fill(~legal, -INF).log_softmax(-1).masked_fill(~legal, 0)
        return F.kl_div(student, legal / legal.sum(-1, keepdim=True), reduction="batchmean")


@case("export", "forward", ops="kl_div", place="criterion", line="F.kl_div", rows=(1, 3), exact=True)
def kl_div_over_forbidden_moves():
    """Teacher and student agree that a move is impossible, and kl_div multiplies 0 by -inf."""
    return Supervised(Distil()), {"x": samples(), "labels": legal_moves((1, 3))}


class Smoothed(nn.Module):
    def forward(self, h, legal):
        return F.cross_entropy(h.masked_fill(~legal, -INF), legal.long().argmax(-1), label_smoothing=0.1)

    def stable(self, h, legal):
        return F.cross_entropy(h.masked_fill(~legal, -30), legal.long().argmax(-1), label_smoothing=0.1)


@case("trace", "forward", ops="cross_entropy_loss", place="criterion", line="F.cross_entropy", rows=(2,))
def label_smoothing_onto_masked_classes():
    """The mask is harmless until smoothing gives the masked classes some weight."""
    return Supervised(Smoothed()), {"x": samples(), "labels": legal_moves((2,))}
