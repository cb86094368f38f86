"""The smallest and largest element of an array."""

import math

import numpy as np

from nanhunt import dtypes
from nanhunt.batch.model import Array
from nanhunt.trace import Reading

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN = 0x8000
_CHUNK = 1 << 17  # stays in the cache between the two reductions
_least, _greatest = np.minimum.reduce, np.maximum.reduce  # `min` and `max` take a detour through Python


def measure(array: Array, count_below: float | None = None) -> Reading:
    dtype = dtypes.name_of(array.dtype)
    if dtype not in dtypes.FLOATS or not array.size:
        return Reading(dtype, array.shape)
    low, high = _of_halves(array) if dtype in _INFINITY_BITS else _of_floats(array)
    reading = Reading(dtype, array.shape, low, high)
    if count_below:
        reading.tiny = int(np.count_nonzero((np.abs(array) < count_below) & (array != 0)))
    return reading


def _of_floats(array: Array) -> tuple[float, float]:
    if array.size <= _CHUNK:
        return float(_least(array, None)), float(_greatest(array, None))
    flat = array.reshape(-1)
    chunks = [flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK)]
    lows, highs = zip(*[(float(_least(each)), float(_greatest(each))) for each in chunks], strict=True)
    return (math.nan, math.nan) if any(map(math.isnan, lows)) else (min(lows), max(highs))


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
