"""What the PyTorch examples share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch


@contextmanager
def seeded() -> Iterator[None]:
    """Seed the CPU's generator, and put the caller's state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def save_scripted(model: torch.nn.Module, path: Path) -> Path:
    torch.jit.script(model).save(path)
    return path


def save_batch(folder: Path, **tensors: torch.Tensor) -> Path:
    path = folder / "batch.npz"
    np.savez(path, allow_pickle=False, **{name: tensor.numpy() for name, tensor in tensors.items()})
    return path
