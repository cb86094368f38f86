"""Inputs and weights as suspects."""

from dataclasses import replace

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis.lab import Setup
from nanhunt.batch.model import Array
from nanhunt.distance import as_real
from nanhunt.graph.edits import SetTensor
from nanhunt.trace import TARGET, Event, Origin, Reading

HUGE = 1e10


def array_of(setup: Setup, origin: Origin) -> Array:
    """Before any cast that the precision option makes."""
    if origin.kind != "input":
        replaced = setup.graph.tensors.get(origin.name)
        return setup.backend.tensor(origin.name) if replaced is None else replaced
    array = setup.batch.target if origin.name == TARGET else setup.batch.inputs[origin.name]
    assert array is not None
    return array


def with_array(setup: Setup, origin: Origin, array: Array) -> Setup:
    if origin.kind != "input":
        return setup.edited([SetTensor(origin.name, array)])
    if origin.name == TARGET:
        return setup.but(batch=replace(setup.batch, target=array))
    return setup.but(batch=replace(setup.batch, inputs=setup.batch.inputs | {origin.name: array}))


def display_name(setup: Setup, origin: Origin) -> str:
    return setup.batch.target_name if origin.name == TARGET else origin.name


def beyond(array: Array, dtype: str) -> Array:
    """Which elements are not finite in this type."""
    with np.errstate(all="ignore"):
        return ~np.isfinite(
            array
            if array.dtype.kind == "c"
            else array.astype(dtype).astype(np.float32 if dtype in dtypes.HALVES else dtype)
        )


def is_mask(array: Array, origin: Origin, dtype: str) -> bool:
    """Nothing but 0 and -inf, or a stored scalar infinity: written on purpose, like a constant in the code."""
    if origin.kind == "parameter" or array.dtype.kind == "c":
        return False
    values, infinite = as_real(array), beyond(array, dtype)
    if np.isnan(values).any():
        return False
    if origin.kind == "buffer" and array.size == 1:
        return True
    return bool((values[infinite] < 0).all() and not values[~infinite].any())


def subnormal(array: Array) -> Array:
    size = np.abs(as_real(array))
    return (size > 0) & (size < dtypes.limits("float32").tiny)


def is_raw_memory(array: Array) -> bool:
    """Pointers and small integers, read as floats, are huge numbers and subnormal ones."""
    if array.dtype.name not in dtypes.FLOATS[1:]:
        return False
    return bool((~(np.abs(as_real(array)) < HUGE)).any() and subnormal(array).any())


def filled(array: Array, bad: Array, fallback: float = 0.0) -> Array:
    """With the median of the sound values in place of the bad ones."""
    sound = array[~bad]
    result = array.copy()
    result[bad] = np.median(as_real(sound[:: sound.size // 100_000 + 1])) if sound.size else fallback
    return result


def tensors_upstream(event: Event) -> list[tuple[Reading, Event, int]]:
    """The inputs and weights that the event depends on, each with an op that reads it and how far away that is."""
    found, seen = [], set(event.operands.values())
    queue = [(reading, event, 0) for reading in event.operands.values()]
    for reading, reader, distance in queue:
        if reading.origin and reading.origin.kind != "constant":
            found.append((reading, reader, distance))
        sources = [(each, reading.producer) for each in reading.producer.operands.values()] if reading.producer else []
        sources += [(each, each.producer) for each in reading.parts if each.producer]
        queue += [(each, user, distance + 1) for each, user in sources if each not in seen]
        seen.update(each for each, _ in sources)
    return found
