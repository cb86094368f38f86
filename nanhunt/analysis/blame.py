"""Names the first fault of a failing run."""

from dataclasses import replace

import numpy as np

from nanhunt.analysis import tensors, training
from nanhunt.analysis.births import Suspect, find_suspects
from nanhunt.analysis.classify import classify
from nanhunt.analysis.closeup import look_closer
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.guilt import first_guilty
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.upstream import finite_causes
from nanhunt.errors import CouldNotFinish
from nanhunt.graph import vocabulary as ops
from nanhunt.trace import Event

_VARIANCE_OPERANDS = ("running_var", "input_var", "var")


def blame(setup: Setup) -> Fault:
    trace = setup.trace
    suspects = find_suspects(setup, trace)
    if not suspects:
        raise CouldNotFinish("The run gives a non-finite result that no traced op accounts for.")
    if training.diverged(trace.history):
        return Fault(setup, "optimizer", "divergence", suspects[0])
    suspect = first_guilty(setup, suspects)
    if suspect.reading:
        return _tensor_fault(setup, suspect, suspects)
    event = suspect.event
    assert event is not None
    if event.direction == "update":
        return Fault(setup, "optimizer", training.update_cause(setup, event), suspect, suspects[1:])
    if training.diverged_in_training(setup.backend.recorded_history):
        return Fault(setup, "optimizer", "divergence", suspect)
    return _stored_cause(setup, suspect, event) or op_fault(setup, suspect, suspects)


def op_fault(setup: Setup, suspect: Suspect, others: list[Suspect]) -> Fault:
    event = suspect.event
    assert event is not None
    view = look_closer(setup, event)
    cause, offender = classify(suspect, view)
    alike = {
        each.key: each
        for each in others
        if not each.origin and each.event and each.event.site.pattern == event.site.pattern
    }
    peers = [each for key, each in alike.items() if key != suspect.key]
    phase = "backward" if event.forward else "forward"
    return Fault(setup, phase, cause, suspect, peers, view, offender, finite_causes(view, cause, offender))  # type: ignore[arg-type]


def _tensor_fault(setup: Setup, suspect: Suspect, others: list[Suspect]) -> Fault:
    origin = suspect.origin
    assert origin is not None
    array, noun = tensors.array_of(setup, origin), "input" if origin.kind == "input" else "weight"
    if tensors.is_raw_memory(array):
        cause = f"uninitialised-{noun}"
    elif origin.name in setup.batch.overflowed or not tensors.beyond(array, "float64").any():
        cause = "cast-overflow"
    else:
        cause = f"non-finite-{noun}"
    if noun == "input":
        return Fault(setup, "input", cause, suspect)
    peers = [each for each in others if each is not suspect and each.origin and each.origin.kind != "input"]
    return Fault(setup, "weights", cause, suspect, peers)


def _stored_cause(setup: Setup, suspect: Suspect, event: Event) -> Fault | None:
    """Two kinds of finite tensor answer for the op that they break: raw memory, and a negative variance."""
    for reading, reader, distance in tensors.tensors_upstream(event.forward or event):
        origin = reading.origin
        assert origin is not None
        name = next(name for name, each in reader.operands.items() if each is reading)
        is_variance = (
            reader.site.kind in ops.BATCH_NORMS and name in _VARIANCE_OPERANDS
        ) or "var" in origin.name.rpartition(".")[2].split("_")
        if origin.kind == "buffer" and is_variance and reading.low < 0 and distance < 6 and "log" not in origin.name:
            cause = "negative-variance"
        elif reading.magnitude > tensors.HUGE and tensors.is_raw_memory(tensors.array_of(setup, origin)):
            cause = "uninitialised-input" if origin.kind == "input" else "uninitialised-weight"
        else:
            continue
        array = tensors.array_of(setup, origin)
        harmless = np.random.default_rng(0).uniform(0.05, 0.1, array.shape).astype(array.dtype)
        trial = tensors.with_array(setup, origin, harmless)
        if suspect.key not in {each.key for each in find_suspects(trial, trial.trace)}:
            stored = replace(
                suspect, role="tensor", event=reader, reading=reading, trail=(event, *suspect.trail)[reader is event :]
            )
            return Fault(setup, "input" if origin.kind == "input" else "weights", cause, stored)
    return None
