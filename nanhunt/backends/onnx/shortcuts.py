"""Results that need no kernel, and extremes that need no pass over the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nanhunt.batch.model import Array
from nanhunt.trace import Reading

REARRANGES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"})


def as_view(op: str, inputs: Sequence[Any]) -> Array | None:
    """A session would copy the operand. None leaves the node, and whatever is wrong with it, to a session."""
    if op != "Reshape" or len(inputs) != 2 or not all(isinstance(each, np.ndarray) for each in inputs):
        return None
    data, shape = inputs
    # A 0 may stand for the operand's own length.
    if shape.dtype != np.int64 or shape.ndim != 1 or not all(each > 0 or each == -1 for each in shape.tolist()):
        return None
    try:
        view: Array = data.reshape(shape)
    except ValueError:
        return None
    return view


def implied_extremes(op: str, operands: Mapping[str, Reading], result: Any) -> tuple[float, float] | None:
    given = next(iter(operands.values()), None)
    if given is None or not isinstance(result, np.ndarray) or not result.size:
        return None
    if op in REARRANGES or op == "Expand":
        return given.low, given.high
    if op == "Relu" and given.finite:
        return max(given.low, 0.0), max(given.high, 0.0)
    return None
