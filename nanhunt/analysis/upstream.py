"""Goes on from the first Inf or NaN to the finite values that caused it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis.closeup import Closeup, is_floats
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.tensors import tensors_upstream
from nanhunt.batch.model import Array
from nanhunt.distance import as_comparable, as_real
from nanhunt.graph import vocabulary as ops
from nanhunt.trace import Event, Reading
from nanhunt.words import number

_GROWTH = 8  # an op that multiplies the magnitude by this much is worth naming
_OUTLIER = 30


class Link(NamedTuple):
    event: Event
    note: str


def finite_causes(view: Closeup, cause: str, offender: str | None) -> list[Link]:
    """The ops that made the offending value what it is, the earliest first."""
    reading = view.event.operands.get(offender or "")
    if reading is None or offender not in view.floats:
        return []
    if cause in ("overflow", "gradient-overflow", "poisoned-statistics"):
        return _growth(reading)
    if not reading.finite:
        return _mask(reading)
    values = view.at_fault(view.floats[offender]) if view.event.site.meaning else None
    if values is not None and values.size and (values == 0).any():
        return _follow(view, reading, lambda each: each == 0, "0")
    if (
        values is not None
        and values.size
        and (values < 0).all()
        and cause == "outside-domain"
        and np.abs(values).max() != 1
    ):
        return _follow(view, reading, lambda each: each < 0, "a negative number")
    return []


def _follow(view: Closeup, reading: Reading, offends: Callable[[Array], Array], what: str) -> list[Link]:
    """Back through the ops whose operand already had the property, to the one that first gave it."""
    links = []
    while (event := reading.producer) and (snapshot := view.kept.get(event.moment)):
        if lost := _lost_epsilon(event, snapshot.operands):
            links.append(Link(event, lost))
        tensors = {name: each for name, each in snapshot.operands.items() if is_floats(each) and each.size > 1} or {
            name: each for name, each in snapshot.operands.items() if is_floats(each)
        }
        carriers = [name for name, each in tensors.items() if offends(as_comparable(each)).any()]
        passes_on = event.site.meaning is not None or event.site.kind in ops.KEEPS_SIGN
        stops = (
            not passes_on
            or (event.site.kind == "neg" and what != "0")
            or event.site.kind in ("sub", "rsub", "softmax", "sigmoid", "exp", "relu", "log")
        )
        if not carriers or stops or not event.operands[carriers[0]].producer:
            source = carriers and not stops and event.operands[carriers[0]].origin
            note = f"received {what} from {source.name}" if source and source.name else _why(event, what)
            return [Link(event, note), *reversed(links)] if not lost else links[::-1]
        reading = event.operands[carriers[0]]
    return links[::-1]


def _why(event: Event, what: str) -> str:
    kind, dtype = event.site.kind, event.outputs[0].dtype if event.outputs else ""
    operand = next(iter(event.operands.values()), None)
    if what == "0" and operand and kind in ("softmax", "sigmoid", "exp", "prod", "cumprod", "det", "linalgdet"):
        return f"rounded to 0 in {dtype}, from values between {number(operand.low)} and {number(operand.high)}"
    if kind == "dequantizelinear":
        return f"gave {what}, which may be a small value that quantisation rounded away"
    if operand and operand.dtype not in dtypes.FLOATS:
        inputs = (
            each.origin.name for each, _, _ in tensors_upstream(event) if each.origin and each.origin.kind == "input"
        )
        return f"received {what} from {next(inputs, 'whole numbers')}"
    if what == "0" and kind in ("add", "sub", "rsub", "log") and dtype in dtypes.HALVES:
        reason = "its operand is exactly 1" if kind == "log" else "its operands cancel exactly"
        return f"gave 0, since {reason} once rounded to {dtype}"
    if kind in ("sub", "rsub") and operand and operand.magnitude and what != "0":
        size = max(each.magnitude for each in event.operands.values())
        return f"gave {what}, as the difference of values up to {number(size)}"
    return f"gave {what}"


def _lost_epsilon(event: Event, operands: dict[str, object]) -> str | None:
    if event.site.kind not in ("add", "clamp", "clampmin", "clip", "max", "maximum") or not event.outputs:
        return None
    dtype = event.outputs[0].dtype
    for value in operands.values():
        if isinstance(value, float) or (is_floats(value) and np.size(value) == 1):  # type: ignore[arg-type]
            size = float(as_real(np.asarray(value)).ravel()[0])
            if 0 < size < dtypes.limits(dtype).smallest / 2:
                return f"has an epsilon of {number(size)}, which is 0 in {dtype}"
            if size == 0 and event.site.kind == "add" and dtype == "float16" and len(event.operands) > 1:
                return "adds a constant that is 0 in float16, probably an epsilon"
    return None


def _growth(reading: Reading) -> list[Link]:
    links, turn = [], reading.producer and reading.producer.turn
    for _ in range(200):
        event = reading.producer
        operands = (
            [each for each in event.operands.values() if each.dtype in dtypes.FLOATS and each.finite] if event else []
        )
        if event is None or not operands or event.turn != turn:  # earlier turns of a loop only repeat the story
            break
        largest = max(operands, key=lambda each: each.magnitude)
        if reading.magnitude > _GROWTH * largest.magnitude and reading.magnitude > 10:
            links.append(
                Link(event, f"raised the magnitude from {number(largest.magnitude)} to {number(reading.magnitude)}")
            )
        if largest.magnitude < 10 or len(links) == 2:
            break
        reading = largest
    return links[::-1]


def _mask(reading: Reading) -> list[Link]:
    while event := reading.producer:
        sources = [each for each in event.operands.values() if not each.finite]
        if not sources:
            break
        if sources[0].origin and event.site.kind not in ops.PRODUCTS:
            origin = sources[0].origin
            where = "a constant" if origin.kind == "constant" else origin.name
            return [Link(event, f"brought in {'NaN' if sources[0].nan else 'an infinity'} from {where}")]
        reading = sources[0]
    return []


def outlying_samples(setup: Setup, rows: list[int]) -> str | None:
    """Whether the failing samples are simply far larger than the others."""
    for name, array in setup.batch.inputs.items():
        if is_floats(array) and setup.batch.is_per_sample(array) and array.size:
            sizes = np.abs(as_real(array)).reshape(len(array), -1).max(1)
            usual = float(np.median(np.delete(sizes, rows)))
            if usual and np.isfinite(worst := sizes[rows].max()) and sizes[rows].min() > _OUTLIER * usual:
                times = f"{number(worst / usual)} times the usual sample's largest value"
                return f"In the batch entry `{name}` they reach {number(worst)}, which is {times}."
    return None
