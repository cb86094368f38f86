"""The smallest and largest element of an array."""

import math

import numpy as np

from nanhunt import dtypes
from nanhunt.batch.model import Array
from nanhunt.trace import Reading

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN = 0x8000
_CHUNK = 1 << 16  # stays in the cache between the two reductions


def measure(array: Array, count_below: float | None = None) -> Reading:
    reading = Reading(dtypes.name_of(array.dtype), array.shape)
    if reading.dtype in dtypes.FLOATS and array.size:
        reading.low, reading.high = _of_halves(array) if reading.dtype in _INFINITY_BITS else _of_floats(array)
        if count_below:
            reading.tiny = int(np.count_nonzero((np.abs(array) < count_below) & (array != 0)))
    return reading


def _of_floats(array: Array) -> tuple[float, float]:
    flat = array.reshape(-1)
    if flat.size <= 8 * _CHUNK:
        return float(flat.min()), float(flat.max())
    chunks = (flat[start : start + 4 * _CHUNK] for start in range(0, flat.size, 4 * _CHUNK))
    bounds = np.array([(chunk.min(), chunk.max()) for chunk in chunks])
    return float(bounds.min()), float(bounds.max())


def _of_halves(array: Array) -> tuple[float, float]:
    """NumPy compares 16-bit floats one by one, but their bits, as integers, thirty times faster."""
    signed, unsigned = array.view(np.int16), array.view(np.uint16)
    top, bottom = int(signed.max()), int(unsigned.max())  # the largest positive, and the most negative
    if max(top, bottom & ~_SIGN) > _INFINITY_BITS[array.dtype.name]:
        return math.nan, math.nan
    if top < 0:
        top = int(unsigned.min())
    elif bottom < _SIGN:
        bottom = int(unsigned.min())
    low, high = np.array([bottom, top], np.uint16).view(array.dtype).astype(np.float64)
    return float(low), float(high)
