"""How time and memory are measured."""

import gc
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")
SETTLING_S = 0.1  # ONNX Runtime's threads spin for about 50 ms after a run, on a core that the next contender needs


class Cost(NamedTuple):
    seconds: float
    peak: int  # bytes
    growth: int  # the peak, less what was held before the work began


def timed(work: Callable[[], Result], device: str = "cpu") -> tuple[float, Result]:
    gc.collect()
    time.sleep(SETTLING_S)
    start = time.perf_counter()
    result = work()
    if cuda := _cuda(device):
        cuda.synchronize(device)
    return time.perf_counter() - start, result


def medians(contenders: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu") -> dict[str, float]:
    """The median time of each. They take turns, so that a busy spell hits all alike.

    The least time would favour the shorter task, which fits more often into a quiet spell.
    """
    times = [[timed(work, device)[0] for work in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(median, zip(*times, strict=True)), strict=True))


def median_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(median, zip(*costs, strict=True)))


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
