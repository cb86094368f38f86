"""The time of a healthy watched training step beside a plain one: `python -m benchmarks.watch`."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

import nanhunt

TARGET = 1.05
Workload = tuple[torch.nn.Module, torch.optim.Optimizer, dict[str, torch.Tensor], Callable[..., torch.Tensor]]


class Overhead(NamedTuple):
    plain_s: float
    watched_s: float
    ratio: float  # the median over pairs of neighbouring steps, so that a drift in the machine's speed cancels


def _distilgpt2(device: str) -> Workload:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    batch = {"tokens": torch.randint(model.config.vocab_size, (4, 128), device=device)}
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5), batch, loss


def _resnet18(device: str) -> Workload:
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").to(device)

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(images).logits, labels)

    batch = {"images": torch.randn(16, 3, 224, 224, device=device), "labels": torch.randint(1000, (16,), device=device)}
    return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), batch, loss


WORKLOADS = {"distilgpt2, 4 × 128 tokens, AdamW": _distilgpt2, "ResNet-18, 16 × 224², SGD": _resnet18}


def watch_overhead(device: str = "cpu", pairs: int = 15) -> dict[str, Overhead]:
    torch.manual_seed(0)
    return {name: _measure(build(device), device, pairs) for name, build in WORKLOADS.items()}


def _measure(workload: Workload, device: str, pairs: int) -> Overhead:
    model, optimizer, batch, loss = workload
    model.train()

    def timed(context: AbstractContextManager[None]) -> float:
        start = time.perf_counter()
        with context:
            optimizer.zero_grad()
            loss(**batch).backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        watch = nanhunt.watch(model, optimizer, out=folder)
        timed(watch.step(batch))  # the first step makes the optimizer's state
        plain: list[float] = []
        watched: list[float] = []
        for pair in range(pairs):
            for is_watched in (True, False) if pair % 2 else (False, True):
                (watched if is_watched else plain).append(timed(watch.step(batch) if is_watched else nullcontext()))
    ratio = statistics.median(slow / fast for slow, fast in zip(watched, plain, strict=True))
    return Overhead(statistics.median(plain), statistics.median(watched), ratio)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pairs", type=int, default=15)
    for name, result in watch_overhead(**vars(parser.parse_args())).items():
        times = f"plain {result.plain_s:.3f} s, watched {result.watched_s:.3f} s"
        print(f"{name}: {times}, {result.ratio:.3f}× (target {TARGET})")
