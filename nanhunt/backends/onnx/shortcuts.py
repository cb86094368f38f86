"""Results that need no kernel, and extremes that need no pass over the result."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nanhunt.batch.model import Array
from nanhunt.trace import Reading

REARRANGES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"})
CARRIES_EXTREMES = REARRANGES | {"Expand", "Relu"}
_WITH_A_NUMBER = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_IMPLYING = CARRIES_EXTREMES | {*_WITH_A_NUMBER}
_WORTH_IT = 1 << 12  # elements


def as_view(inputs: Sequence[Any]) -> Array | None:
    """A Reshape, for which a session would copy. None leaves the node, and whatever is wrong with it, to a session."""
    data, shape = inputs if len(inputs) == 2 else (None, None)
    if not isinstance(data, np.ndarray) or not isinstance(shape, np.ndarray):
        return None
    if shape.dtype != np.int64 or shape.ndim != 1:
        return None
    lengths = shape.tolist()
    if 0 in lengths or min(lengths, default=1) < -1:  # a 0 may stand for the operand's own length
        return None
    try:
        view: Array = data.reshape(lengths)
    except ValueError:
        return None
    return view


def implied_extremes(op: str, operands: Mapping[str, Reading], result: Any) -> tuple[float, float] | None:
    if op not in _IMPLYING or not operands or not isinstance(result, np.ndarray) or not result.size:
        return None
    given, *others = operands.values()
    if op in _WITH_A_NUMBER:
        applies = others and result.dtype == np.float32 and result.size > _WORTH_IT  # a literal has no reading
        return _with_a_number(_WITH_A_NUMBER[op], given, *others) if applies else None
    return None if op == "Relu" and not given.finite else carried_extremes(op, given)


def carried_extremes(op: str, given: Reading) -> tuple[float, float]:
    """Of a result that is not empty, from those of the first operand. What Relu makes of a NaN is not known."""
    return (max(given.low, 0.0), max(given.high, 0.0)) if op == "Relu" else (given.low, given.high)


def _with_a_number(function: Callable[[Any, Any], Any], one: Reading, other: Reading) -> tuple[float, float] | None:
    """Rounding keeps the order of values, so extremes come from extremes if one operand is the same everywhere."""
    if (one.low != one.high and other.low != other.high) or not (one.finite and other.finite):
        return None
    ends = (
        float(function(np.float32(one.low), np.float32(other.low))),
        float(function(np.float32(one.high), np.float32(other.high))),
    )
    return min(ends), max(ends)
