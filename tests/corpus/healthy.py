"""Sound models that hold NaN or Inf on purpose, or pass close to a fault."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.parts import INF, NAN, WIDTH, Host, samples
from tests.corpus.state import convnet, images
from tests.corpus.text import graph


def healthy(format, scale=1.0, **details):
    return block(format, scale=scale, rows=(2,), **details)


@healthy("script", scale=0)
class HealthyTwoSidedWhere(nn.Module):
    def forward(self, h):
        zero = h == 0
        safe = torch.where(zero, torch.ones_like(h), h)
        return torch.where(zero, torch.ones_like(h), safe.sin() / safe) + h.norm(2, [-1], True)


@healthy("export", scale=300)
class HealthyTopKRouting(nn.Module):
    def forward(self, h):
        kept = h.masked_fill(h < h.topk(2).values[:, -1:], -INF)
        return kept.log_softmax(-1).exp() + kept.logsumexp(-1, keepdim=True)


@healthy("trace", scale=0)
class HealthyDegreePatchedWithoutGradient(nn.Module):
    """The usual graph normalisation: make Inf, then overwrite it in place."""

    def forward(self, h):
        scale = (h != 0).float().sum(-1, keepdim=True).pow(-0.5)
        scale.masked_fill_(scale == INF, 0)
        return h * scale


@healthy("export", scale=0)
class HealthyFusedAttentionOverNoKeys(nn.Module):
    def forward(self, h):
        tokens = h.view(-1, 1, 4, 2)
        return F.scaled_dot_product_attention(tokens, tokens, tokens, (tokens != 0).any(-1).unsqueeze(2)).flatten(1)


@healthy("script", scale=0)
class HealthyReluStopsAnInfiniteSlope(nn.Module):
    """sqrt sends back Inf and NaN, and relu's backward selects 0 in their place."""

    def forward(self, h):
        return h.relu().sqrt()


@healthy("trace", scale=60, options={"precision": "fp16", "loss": "none"})
class HealthySigmoidByExpAtInference(nn.Module):
    def forward(self, h):
        return 1 / (1 + torch.exp(-h))


@healthy("export", scale=2000, options={"precision": "amp-bf16"})
class HealthyLargeProductsInBfloat(nn.Module):
    def forward(self, h):
        return F.layer_norm(h * h.roll(1, -1), (WIDTH,))


@case("script")
def healthy_nan_embedding_that_no_sample_uses():
    model = nn.Sequential(nn.Embedding(12, WIDTH), Host(nn.GELU()))
    model[0].weight.data[11] = NAN
    return model, {"input": torch.randint(11, (6, 4))}


@case("trace", options={"loss": "cross_entropy", "optimizer": "adam", "lr": 0.1, "steps": 10})
def healthy_bumpy_training_with_ignored_labels():
    return convnet(), {"input": images(), "target": torch.tensor([0, -100, 2, 1, -100, 0])}


@case("onnx")
def healthy_onnx_log_of_zero_is_floored():
    body = "power = Relu(h)  level = Log(power)  z = Max(level, floor)"
    return graph(body, constants="float floor = {-10}", opset=12), {"x": samples()}


@case("onnx")
def healthy_onnx_where_discards_nan():
    body = "root = Sqrt(h)  large = Greater(h, one)  z = Where(large, root, h)"
    return graph(body, opset=19), {"x": samples(100, (2,))}
