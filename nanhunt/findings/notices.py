"""What does not fail yet, and what is infinite on purpose."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from nanhunt import dtypes
from nanhunt.analysis import tensors, training
from nanhunt.analysis.births import is_birth
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.outputs import WRONG
from nanhunt.analysis.silent import drift
from nanhunt.findings.evidence import brief_place
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.expr import Call, Var, walk
from nanhunt.graph.expr import number as constant
from nanhunt.graph.model import LOSS, Site
from nanhunt.report import Notice
from nanhunt.trace import Event
from nanhunt.words import number

MAX_NOTICES = 8
_HEADROOM = 4
_MASK_SIZE = 1e4  # a negative value from here down, with nothing as large above 0, is taken for a mask
_CLOSE = 1e-6


class _Found(NamedTuple):
    urgency: float
    code: str
    site: Site | None
    message: str
    name: str | None = None


def risks(setup: Setup, explained: Collection[object]) -> list[Notice]:
    """Of a run that is clean, as uploaded or as repaired. The sites of the `explained` patterns are in a finding."""
    events = (event for event in setup.trace.events if not event.site.anchor)
    found = [each for event in events for each in _risks_at(setup, event) if event.site.pattern not in explained]
    for name, array in setup.batch.inputs.items():
        if tensors.is_raw_memory(array):
            found.append(_Found(9, "raw-memory", None, f"`{name}` has subnormal values beside huge ones.", name))
    if training.diverged(setup.trace.history):
        losses = training.finite_values(setup.trace.history, "loss")
        found.append(
            _Found(8, "rising-loss", None, f"The loss rose from {number(losses[0])} to {number(max(losses))}.")
        )
    if setup.graph is setup.backend.graph and (error := drift(setup) or 0.0) > WRONG:
        message = f"The output is {min(error, 99):.0%} from a run in a wider type, through rounding alone."
        found.append(_Found(7, "precision-loss", None, message))
    return _notices(sorted(found, key=lambda each: -each.urgency))


def harmless(setup: Setup) -> list[Notice]:
    found = []
    for event in (each for each in setup.trace.events if not each.site.anchor):
        origins = [each.origin for each in event.operands.values() if each.origin and not each.finite]
        if missing := next((each for each in origins if each.kind == "input" and _holds_nan(event)), None):
            name = tensors.display_name(setup, missing)
            found.append(_Found(0, "missing-values", None, f"`{name}` holds NaN, which the model removes.", name))
        elif event.finite or event.site.kind in ops.UNINITIALISED:
            continue
        elif is_birth(event) or (any(each.nan for each in event.outputs) and not _holds_nan(event)):
            what = f"The {'gradient' if event.forward else 'result'} of `{event.site.label}`"
            found.append(
                _Found(0, "absorbed", event.site, f"{what} is not finite in places, and later ops remove that.")
            )
        elif origins:
            found.append(
                _Found(
                    0,
                    "mask",
                    event.site,
                    f"`{event.site.label}` brings in a non-finite constant, which reaches no result.",
                )
            )
    return _notices(found)


def _holds_nan(event: Event) -> bool:
    return any(each.nan for each in event.operands.values())


def _notices(found: Iterable[_Found]) -> list[Notice]:
    notices: dict[object, Notice] = {}
    sites: set[object] = set()
    for each in found:
        key = each.code, (each.site.pattern if each.site.source else each.message) if each.site else each.name
        if key not in notices:
            where = brief_place(each.site) if each.site else {"name": each.name}
            notices[key] = Notice.model_validate({"code": each.code, "message": each.message, **where})
        elif each.site and (key, each.site.id) not in sites:
            notices[key].count += 1
        sites.add((key, each.site and each.site.id))
    return list(notices.values())[:MAX_NOTICES]


def _size(low: float, high: float) -> float:
    """The magnitude, leaving out what looks like a mask."""
    above, below = (value if math.isfinite(value) else 0.0 for value in (high, -low))
    return above if below >= _MASK_SIZE and above < _MASK_SIZE / 10 else max(above, below)


def _risks_at(setup: Setup, event: Event) -> Iterator[_Found]:
    site = event.site
    if not event.outputs or event.outputs[0].dtype not in dtypes.FLOATS or (site.id == LOSS and site.kind == "sum"):
        return
    output, half = event.outputs[0], dtypes.limits("float16")
    size, largest = _size(output.low, output.high), dtypes.limits(output.dtype).largest
    what = f"{'The gradient of ' if event.forward else ''}`{site.label}`"
    if size > half.largest / _HEADROOM:  # only the op that takes a value over a line is named
        given = max((_size(each.low, each.high) for each in event.operands.values()), default=0.0)
        if size > largest / _HEADROOM >= given:
            yield _Found(
                5 + size / largest,
                "little-headroom",
                site,
                f"{what} reaches {number(size)}, and {output.dtype} ends at {number(largest)}.",
            )
        elif size > half.largest >= given and setup.narrowest != "float16":
            yield _Found(
                2 + 1 / (event.index + 2),
                "half-overflow",
                site,
                f"{what} reaches {number(size)}, which would overflow float16.",
            )
    if event.direction == "forward" and isinstance(site.meaning, Call):
        yield from _edges(setup, event, site.meaning)


def _edges(setup: Setup, event: Event, meaning: Call) -> Iterator[_Found]:
    site, dtype = event.site, event.outputs[0].dtype
    for part in (each for each in walk(meaning) if isinstance(each, Call)):
        operand = part.args[-1]
        if not isinstance(operand, Var):
            continue
        reading = event.operands.get(operand.name)
        value = constant(setup.graph.resolve(site.operands[operand.name]))
        if part.op in ("add", "maximum") and value and 0 < value < dtypes.limits("float16").smallest / 2:
            already = dtype == "float16"
            yield _Found(
                4 if already else 1,
                "half-epsilon",
                site,
                f"The epsilon {number(value)} in `{site.label}` {'is' if already else 'would be'} 0 in float16.",
            )
        if reading is None or value is not None or not reading.finite or reading.dtype not in dtypes.FLOATS:
            continue
        if part.op in ("log", "sqrt", "div") and 0 <= reading.low < _CLOSE and reading.high and event.finite:
            yield _Found(
                3,
                "near-singularity",
                site,
                f"`{site.label}` receives values down to {number(reading.low)}, and fails at 0.",
            )
        elif part.op in ("acos", "asin", "atanh") and 1 - reading.magnitude < 10 * _CLOSE:
            yield _Found(
                3,
                "near-singularity",
                site,
                f"`{site.label}` receives values within {number(1 - reading.magnitude)} of ±1.",
            )
        elif (
            part.op == "exp" and event.finite and reading.high > 0.8 * (limit := math.log(dtypes.limits(dtype).largest))
        ):
            yield _Found(
                4,
                "near-singularity",
                site,
                f"`exp` receives up to {number(reading.high)}, and overflows at {number(limit)}.",
            )
