"""Faults in the data, the weights, the running statistics and the optimizer."""

import copy

import torch
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.parts import INF, NAN, WIDTH, Host, samples


def convnet():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))


def images():
    return samples(shape=(2, 6, 6))


def regression():
    return {"x": samples(), "target": samples(shape=(3,))}


@case("export", "input", place="input", rows=(3,), options={"loss": "cross_entropy"})
def batch_norm_spreads_one_dead_pixel():
    batch = {"input": images(), "target": torch.randint(3, (6,))}
    batch["input"][3, 1, 2, 2] = NAN
    return convnet(), batch


@case("script", "input", place="target", rows=(0, 4), options={"loss": "l1"})
def log_of_zero_sales_as_a_target():
    """The loss is Inf, while the gradients of an L1 loss stay finite."""
    batch = regression()
    batch["target"][[0, 4], 1] = -INF
    return Host(nn.ReLU()), batch


@case("trace", "input", place="x", options={"loss": "mse"})
def a_column_missing_from_every_sample():
    batch = regression()
    batch["x"][:, 6] = NAN
    return Host(nn.Tanh()), batch


@block("script", "forward", scale=0, rows=(4,), ops="log10", line="torch.log10")
class BatchNormSpreadsTheDecibelsOfSilence(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, h):
        decibels = 20 * torch.log10(h.abs())
        return self.norm(decibels)

    def stable(self, h):
        return self.norm(20 * torch.log10(h.abs().clamp_min(1e-8)))


@block("trace", "forward", scale=1e21, rows=(1,), ops="batch_norm", place="block.norm")
class SentinelPoisonsTheRunningVariance(nn.Module):
    """Outputs and gradients are finite, but the stored variance is Inf from now on."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, h):
        return self.norm(h)

    def stable(self, h):
        return self.norm(h.clamp(-1e4, 1e4))


@case("script", "weights", place="4.running_var", options={"mode": "eval"})
def negative_variance_after_merging_checkpoints():
    twin = convnet()
    model = copy.deepcopy(twin)
    model[4].running_var[2] = -0.03
    return model, {"input": images()}, twin


@case("export", "weights", place="0.weight", rows=(1, 5))
def one_rare_token_has_a_nan_embedding():
    twin = nn.Sequential(nn.Embedding(12, WIDTH), Host(nn.LayerNorm(WIDTH)))
    model, tokens = copy.deepcopy(twin), torch.randint(11, (6, 4))
    model[0].weight.data[11] = NAN
    tokens[[1, 5], 2] = 11
    return model, {"input": tokens}, twin


@case("trace", "weights", place="block.0.weight")
def finite_raw_memory_in_a_layer():
    """torch.empty was never filled: subnormals beside huge values, and no NaN to search for."""
    twin = Host(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    model = copy.deepcopy(twin)
    leftovers = torch.tensor([0, 4.6e-41, 0, 1.4e-45, 7.1e31, 3.1e-41, 0, -2.9e38, 4.6e-41])
    model.block[0].weight.data = leftovers[torch.randint(9, (WIDTH, WIDTH))]
    return model, {"x": samples()}, twin


def training(optimizer, **settings):
    return {"loss": "mse", "optimizer": optimizer, "steps": 12} | settings


@case("script", "optimizer", options=training("rmsprop", eps=0.0), cure={"eps": 1e-8})
def rmsprop_without_epsilon_meets_a_blank_feature():
    batch = regression()
    batch["x"][:, 3] = 0
    return Host(nn.Tanh()), batch


@case("trace", "optimizer", options=training("adamw", precision="fp16", lr=0.01), cure={"precision": "fp32"})
def adamw_squares_small_gradients_to_zero():
    return Host(nn.Sequential(nn.Sigmoid(), nn.Linear(WIDTH, WIDTH), nn.Sigmoid())), regression()


class Rate(nn.Module):
    def forward(self, h):
        return h.exp()


@case("export", "optimizer", options=training("sgd", lr=2.0), cure={"lr": 0.02})
def overshooting_steps_end_in_an_exp():
    """The loss grows from step to step. The exp that finally overflows is innocent."""
    return Host(Rate()), regression()
