"""Failures that leave every result finite: an overflow or underflow whose only trace is a wrong output."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from nanhunt import dtypes
from nanhunt.analysis.births import Suspect, is_birth
from nanhunt.analysis.blame import op_fault
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.outputs import WRONG, float_outputs, output_error
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import EditError, Replace, Widen
from nanhunt.graph.expr import Expr, Ref
from nanhunt.trace import Event, Probe, Trace

_FEW_BITS = 8  # within this factor of the smallest number, little of a value is left
_FLOOR = 1e-6


def drift(setup: Setup) -> float | None:
    """How far the outputs are from a wider run. In float32 that run is made only if something overflowed."""
    shadow = _shadow(setup)
    return output_error(float_outputs(setup.trace), float_outputs(shadow), _FLOOR) if shadow else None


def find_silent_fault(setup: Setup) -> Fault | None:
    """Rounding alone can move an output, so an op is blamed only if its loss of range does so in the wide run too."""
    error, shadow = drift(setup), _shadow(setup)
    if error is None or shadow is None or error <= WRONG:
        return None
    limits = dtypes.limits(setup.narrowest)

    def overflowing(result: Ref) -> Expr:
        return ops.where(result > limits.largest, math.inf, ops.where(result < -limits.largest, -math.inf, result))

    def underflowing(result: Ref) -> Expr:
        return ops.where(ops.abs_(result) < _FEW_BITS * limits.smallest, 0.0, result)

    for cause, find, narrowed in (("overflow", _overflows, overflowing), ("underflow", _underflows, underflowing)):
        events = list(
            {event.site.id: event for event in reversed(find(setup)) if event.site.id in setup.graph.by_id}.values()
        )
        events.sort(key=lambda event: event.index)
        guilty = _first_that_matters(setup, shadow, events, narrowed)
        if guilty := guilty or (_inside_a_fused_op(setup, shadow, events) if cause == "overflow" else None):
            suspect = Suspect("birth", guilty, trail=_until_absorbed(setup, guilty))
            others = [Suspect("birth", event) for event in events[events.index(guilty) :]]
            return replace(op_fault(setup, suspect, others), cause=cause, silent=error)
    return None


def _first_that_matters(
    setup: Setup, shadow: Trace, events: list[Event], narrowed: Callable[[Ref], Expr]
) -> Event | None:
    def matter(count: int) -> bool:
        try:
            limited = setup.edited(
                Replace(each.site.id, narrowed(Ref(each.site.outputs[0]))) for each in events[:count]
            )
            trace = limited.run(Probe(widen=setup.narrowest, step=0))
        except EditError:
            return False
        outputs = [each for each in trace.results if each.kind == "output"]
        return not all(each.reading.finite for each in outputs) or _moves(trace, shadow)

    harmless, count = 0, min(1, len(events))  # the culprit is usually among the first, so double before bisecting
    while count > harmless:
        if matter(count):
            return events[bisect_left(range(count - 1), True, lo=harmless, key=lambda index: matter(index + 1))]
        harmless, count = count, min(2 * count, len(events)) if count < 4 else len(events)
    return None


def _inside_a_fused_op(setup: Setup, shadow: Trace, events: list[Event]) -> Event | None:
    """Its true result fits the type, so it is enough to widen the op alone."""
    largest = dtypes.limits(setup.narrowest).largest
    fitting = {each.moment for each in shadow.events if all(output.magnitude <= largest for output in each.outputs)}
    for event in [each for each in events if each.moment in fitting][:4]:
        widened = setup.edited([Widen(frozenset({event.site.id}), dtypes.WIDER[setup.narrowest])])
        try:
            if _moves(widened.trace, setup.trace):
                return event
        except EditError:
            continue
    return None


def _moves(trace: Trace, reference: Trace) -> bool:
    return (output_error(float_outputs(trace), float_outputs(reference), _FLOOR) or 0.0) > WRONG / 2


def _until_absorbed(setup: Setup, birth: Event) -> tuple[Event, ...]:
    trail, last = [], birth
    for event in setup.trace.events[birth.index + 1 :]:
        if last.finite:
            break
        if any(each.producer is last for each in event.operands.values()):
            trail.append(last := event)
    return tuple(trail)


def _shadow(setup: Setup) -> Trace | None:
    shadow = setup.shadow(setup.narrowest) if setup.narrowest in dtypes.HALVES or _overflows(setup) else None
    return None if shadow is None or shadow.raised else shadow


def _overflows(setup: Setup) -> list[Event]:
    forward = (event for event in setup.trace.events if event.direction == "forward" and not event.finite)
    # In float32, the log of 0 is how a mask is made. In half precision the 0 may be a rounded number.
    skipped = ops.UNINITIALISED if setup.narrowest in dtypes.HALVES else (*ops.UNINITIALISED, "log")
    return [event for event in forward if event.site.kind not in skipped and is_birth(event)]


def _underflows(setup: Setup) -> list[Event]:
    if setup.narrowest != "float16":
        return []
    limit = _FEW_BITS * dtypes.limits("float16").smallest
    wide = setup.run(Probe(widen="float16", count_below=limit, step=setup.trace.step))
    small = {event.moment for event in wide.events if event.outputs and event.outputs[0].tiny}
    forward = (event for event in setup.trace.events if event.direction == "forward")
    return [event for event in forward if event.moment in small and event.outputs[0].dtype == "float16"]
