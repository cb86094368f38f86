"""How time and memory are measured."""

import gc
import math
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    peak: int  # bytes
    growth: int  # the peak, less what was held before the work began


def timed(work: Callable[[], Result], device: str = "cpu") -> tuple[float, Result]:
    gc.collect()
    start = time.perf_counter()
    result = work()
    if cuda := _cuda(device):
        cuda.synchronize(device)
    return time.perf_counter() - start, result


def fastest(contenders: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu") -> dict[str, float]:
    """The least time of each. They take turns, so that a busy spell hits all alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, work in contenders.items():
            best[name] = min(best[name], timed(work, device)[0])
    return best


def in_fresh_process(function: Callable[..., Result], *args: Any) -> Result:
    """That process imports only the modules of `function` and `args`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def cost_of(work: Callable[[], Result], device: str = "cpu") -> tuple[Cost, Result]:
    """For use in a fresh process. Memory is resident memory, or for PyTorch on CUDA what it allocated there."""
    before = 0 if _cuda(device) else _resident("VmRSS")
    seconds, result = timed(work, device)
    peak = cuda.max_memory_allocated(device) if (cuda := _cuda(device)) else _resident("VmHWM")
    return Cost(seconds, peak, peak - before), result


def _resident(field: str) -> int:
    # getrusage would not do: its peak starts from the parent's.
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def _cuda(device: str) -> Any:
    return sys.modules["torch"].cuda if device != "cpu" and "torch" in sys.modules else None
