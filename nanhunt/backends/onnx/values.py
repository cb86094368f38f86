"""A value of a running graph, with its reading."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np

from nanhunt.backends.onnx.extremes import measure
from nanhunt.batch.model import Array
from nanhunt.trace import Reading, Result, Trace


class Held:
    __slots__ = ("reading", "size", "value")

    def __init__(self, value: Any, reading: Reading) -> None:
        self.value, self.reading = value, reading  # an array, a list of them, or None
        self.size = value.nbytes if isinstance(value, np.ndarray) else sum(each.nbytes for each in arrays_in(value))


Values = MutableMapping[str, Held]


def hold(value: Any, count_below: float | None = None) -> Held:
    if isinstance(value, np.ndarray):
        return Held(value, measure(value, count_below))
    bounds = np.array([(item.low, item.high) for item in map(measure, arrays_in(value))] or [(0.0, 0.0)])
    return Held(value, Reading("", (), float(bounds.min()), float(bounds.max())))  # a sequence counts as one value


def conclude(trace: Trace, names: Sequence[str], outputs: Sequence[Held]) -> None:
    trace.results = [Result("output", name, each.reading) for name, each in zip(names, outputs, strict=True)]
    arrays = [array for each in outputs for array in arrays_in(each.value) if array.dtype.kind != "O"]
    trace.read_outputs = lambda: arrays


def arrays_in(value: Any) -> list[Array]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, np.ndarray)]
