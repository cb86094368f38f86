"""The fixes for a bad input or a bad weight."""

import math
import zlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis import tensors
from nanhunt.analysis.births import Suspect
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.batch.model import Array
from nanhunt.distance import as_real
from nanhunt.graph.edits import SetTensor
from nanhunt.repair.trial import Trial
from nanhunt.rules.catalogue import RULES
from nanhunt.words import counted, listed

_DROP = """\
# Before the forward pass: masking the loss afterwards still leaves NaN gradients.
sound = {test}.reshape(len({tensor}), -1).all(1)
batch = {subset}
# Under DDP every rank must still call backward, or the others wait for ever. If no sample is
# left, run a batch that is known to be sound and multiply its loss by 0."""
_OF_TUPLE, _OF_DICT = "[value[sound] for value in batch]", "{name: value[sound] for name, value in batch.items()}"
_FILL = """\
# Before the forward pass: masking the loss afterwards still leaves NaN gradients.
# The batch keeps its size, so under DDP every rank still calls backward and none waits.
{tensor}[~{test}] = 0.0"""
_INITIALISE = """\
# Where {name} is made, start from zeros: torch.empty and np.empty return raw memory.
buffer = torch.zeros({shape})
# Or cut the buffer to the rows that were written."""


def input_trials(fault: Fault) -> Iterator[Trial]:
    origin, reading = fault.suspect.origin, fault.suspect.reading
    assert origin is not None and reading is not None
    name = tensors.display_name(fault.setup, origin)
    entry = fault.setup.batch.entry_names.get(name, name)
    tensor = f"batch[{entry if entry.isdecimal() else repr(entry)}]"
    limit = dtypes.limits(reading.dtype).largest
    test = f"(abs({tensor}) < float('inf'))" if fault.cause == "non-finite-input" else f"(abs({tensor}) <= {limit:g})"
    fixed_size = any(
        spec.shape and spec.shape[0] for spec in fault.setup.backend.signature.inputs if spec.name == origin.name
    )
    raw = fault.cause == "uninitialised-input"  # the remedy is to fill the buffer, not to lose samples
    if fault.rows and not raw and not fixed_size and fault.setup.backend.recorded_batch is None:
        trial = Trial(
            fault,
            RULES["drop-rows"],
            partial(_without_rows, _uploaded_rows(fault)),
            snippet=_DROP.format(test=test, tensor=tensor, subset=_OF_TUPLE if entry.isdecimal() else _OF_DICT),
        )
        yield _run(trial, f"Without {counted(len(fault.rows), 'sample')}")
    for fill in (0.0, 1.0):
        snippet = (
            _INITIALISE.format(name=repr(name), shape=reading.shape) if raw else _FILL.format(test=test, tensor=tensor)
        )
        snippet = snippet.replace("] = 0.0", "] = 1.0").replace("torch.zeros", "torch.randn") if fill else snippet
        trial = Trial(fault, RULES["fill-values"], partial(_filled_input, fault, fill), snippet=snippet)
        yield _run(trial, "With the bad values filled")


def weight_trials(fault: Fault) -> Iterator[Trial]:
    edits = tuple(_sound_weight(fault, suspect) for suspect in (fault.suspect, *fault.peers))
    names = [edit.name for edit in edits]
    if fault.cause == "uninitialised-weight":
        change = "value[...] = np.random.normal(0, 0.02, value.shape)  # and initialise it where it is made"
    else:
        tests = {"negative-variance": "value >= 0", "cast-overflow": "abs(value) <= 65504"}
        change = f"sound = {tests.get(fault.cause, 'np.isfinite(value)')}\n    "
        change += "value[~sound] = np.median(value[sound]) if sound.any() else 0.0"
    snippet = fault.setup.backend.weight_editing.format(names=names, change=change)
    trial = Trial(fault, RULES["replace-weights"], lambda setup: setup.edited(edits), edits, snippet=snippet)
    yield _run(trial, f"With new values in {listed(names, 3)}")


def _run(trial: Trial, condition: str) -> Trial:
    if trial.begin():
        trial.measured = f"{condition} this fault is gone."
        if not trial.after.trace.clean:
            trial.flaws.append("another fault remains")
    return trial


def _uploaded_rows(fault: Fault) -> set[int]:
    numbers = fault.setup.rows
    return {numbers[row] if numbers else row for row in fault.rows or ()}


def _without_rows(dropped: set[int], setup: Setup) -> Setup:
    numbers = setup.rows or tuple(range(setup.batch.size or 0))
    kept = [row for row, uploaded in enumerate(numbers) if uploaded not in dropped]
    return setup.but(batch=setup.batch.take(kept), rows=tuple(numbers[row] for row in kept))


def _filled_input(fault: Fault, fill: float, setup: Setup) -> Setup:
    origin, reading = fault.suspect.origin, fault.suspect.reading
    assert origin is not None and reading is not None
    array = tensors.array_of(setup, origin).copy()
    if fault.cause == "uninitialised-input":
        rows = fault.rows or slice(None)
        array[rows] = fill * np.random.default_rng(0).standard_normal(array[rows].shape)
    else:
        array[tensors.beyond(array, reading.dtype)] = fill
    return tensors.with_array(setup, origin, array)


def _sound_weight(fault: Fault, suspect: Suspect) -> SetTensor:
    assert suspect.origin is not None and suspect.reading is not None
    name, array = suspect.origin.name, tensors.array_of(fault.setup, suspect.origin)
    bad = as_real(array) < 0 if fault.cause == "negative-variance" else tensors.beyond(array, suspect.reading.dtype)
    if tensors.is_raw_memory(array) or bad.all():
        return SetTensor(name, _initial(name, array))
    return SetTensor(name, tensors.filled(array, bad))


def _initial(name: str, like: Array) -> Array:
    last = name.rpartition(".")[2]
    if like.ndim < 2 and any(part in last for part in ("var", "weight", "scale", "gamma", "temp", "std")):
        return np.ones_like(like)
    if like.ndim < 2 and any(part in last for part in ("bias", "mean", "beta")):
        return np.zeros_like(like)
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(like.shape, np.float32)
    return np.asarray(noise / math.sqrt(max(math.prod(like.shape[1:]), like.shape[0] if like.ndim else 1))).astype(
        like.dtype
    )
