"""Failures that leave every result finite: an overflow or underflow whose only trace is a wrong output."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from nanhunt import dtypes
from nanhunt.analysis.births import Suspect, is_birth
from nanhunt.analysis.blame import op_fault
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Widen
from nanhunt.repair.trial import WRONG, Trial, float_outputs, output_error
from nanhunt.repair.widening import widen
from nanhunt.trace import Event, Probe

_FEW_BITS = 16  # within this factor of the smallest number, little of a value is left


def drift(setup: Setup) -> float | None:
    """How far the outputs are from a wider run. In float32 that run is made only if something overflowed."""
    overflows = _overflows(setup)
    narrow = _narrow(setup, overflows)
    shadow = setup.shadow(narrow) if overflows or narrow in dtypes.HALVES else None
    if shadow is None or shadow.raised:
        return None
    return output_error(float_outputs(setup.trace), float_outputs(shadow), floor=1e-6)


def find_silent_fault(setup: Setup) -> tuple[Fault, Iterator[Trial]] | None:
    """Blames an op only if widening it brings the output back. The first of the trials is the one that showed so."""
    error = drift(setup)
    if error is None or error <= WRONG:
        return None
    for cause, find in (("overflow", _overflows), ("underflow", _underflows)):
        if not (events := find(setup)):
            continue
        fault = _fault(setup, events[0], cause, error)
        trials = widen(fault, seeds=[event.site.id for event in events])
        trial = next(trials, None)
        if trial is None or trial.rejected or not isinstance(edit := trial.edits[0], Widen):
            continue
        if guilty := [event for event in events if event.site.id in edit.sites]:
            if guilty[0] is not events[0]:
                trial.fault = fault = _fault(setup, guilty[0], cause, error)
            fault.peers = list(
                {
                    event.site.id: Suspect("birth", event) for event in guilty if event.site is not guilty[0].site
                }.values()
            )
            return fault, chain([trial], trials)
    return None


def _fault(setup: Setup, event: Event, cause: str, error: float) -> Fault:
    return replace(
        op_fault(setup, Suspect("birth", event, trail=_until_absorbed(setup, event)), []), cause=cause, silent=error
    )


def _until_absorbed(setup: Setup, birth: Event) -> tuple[Event, ...]:
    trail, last = [], birth
    for event in setup.trace.events[birth.index + 1 :]:
        if last.finite:
            break
        if any(each.producer is last for each in event.operands.values()):
            trail.append(last := event)
    return tuple(trail)


def _narrow(setup: Setup, overflows: list[Event]) -> str:
    return setup.narrowest if setup.narrowest in dtypes.HALVES or not overflows else overflows[0].outputs[0].dtype


def _overflows(setup: Setup) -> list[Event]:
    births = (
        event for event in setup.trace.events if event.direction == "forward" and not event.finite and is_birth(event)
    )
    # In float32, the log of 0 is how a mask is made. In half precision the 0 may be a rounded number.
    skipped = ops.UNINITIALISED if setup.narrowest in dtypes.HALVES else (*ops.UNINITIALISED, "log")
    return [event for event in births if event.site.kind not in skipped]


def _underflows(setup: Setup) -> list[Event]:
    if setup.narrowest != "float16":
        return []
    limit = _FEW_BITS * dtypes.limits("float16").smallest
    wide = setup.run(Probe(widen="float16", count_below=limit, step=setup.trace.step))
    small = {
        event.moment
        for event in wide.events
        if event.direction == "forward" and any(each.tiny for each in event.outputs)
    }
    return [
        event
        for event in setup.trace.events
        if event.moment in small and any(each.dtype == "float16" for each in event.outputs)
    ]
