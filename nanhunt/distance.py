"""How far apart two sets of values are."""

import math
from collections.abc import Iterable

import numpy as np

from nanhunt import dtypes
from nanhunt.batch.model import Array


def as_real(array: Array) -> Array:
    """In float64, where squares of any narrower type fit."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return np.asarray(array, np.float64)


def as_comparable(array: Array) -> Array:
    """For tests and extremes, which need no float64 copy of a tensor that may be huge."""
    if array.dtype.name in dtypes.HALVES:
        return array.astype(np.float32)
    return array if array.dtype == np.float32 else as_real(array)


def finite_range(values: Array) -> tuple[float, float] | None:
    """The least and the greatest of the finite values, if there are any."""
    finite = np.isfinite(values)
    if not finite.all():
        values = values[finite]
    return (float(values.min()), float(values.max())) if values.size else None


def relative_error(pairs: Iterable[tuple[Array, Array]], floor: float = 1e-30) -> float | None:
    """Relative L2 over all (got, wanted) pairs, at the elements that are finite in both. None if there are none."""
    error = size = 0.0
    compared = False
    with np.errstate(all="ignore"):
        for got, wanted in pairs:
            if got.shape != wanted.shape:
                return math.inf
            got, wanted = as_real(got).ravel(), as_real(wanted).ravel()
            both = np.isfinite(got) & np.isfinite(wanted)
            if not both.all():
                got, wanted = got[both], wanted[both]
            compared |= got.size > 0
            error += float(np.square(got - wanted).sum())
            size += float(np.square(wanted).sum())
    if not compared:
        return None
    return math.sqrt(error) / max(math.sqrt(size), floor) if math.isfinite(error) else math.inf


def disagreement(got: Array, wanted: Array) -> float:
    """The relative error of two runs of one op, or inf if they are not finite in the same places."""
    if got.shape == wanted.shape and (np.isfinite(as_real(got)) != np.isfinite(as_real(wanted))).any():
        return math.inf
    return relative_error([(got, wanted)]) or 0.0


def beyond_rounding(dtype: str) -> float:
    """The disagreement that two sound kernels stay under. It allows for TF32 in float32 products."""
    return max(5e-3, 8 * dtypes.limits(dtype).eps)
