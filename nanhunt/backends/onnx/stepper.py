"""Runs a graph site by site, and records the events."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nanhunt import dtypes
from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.backends.garbage import collector_paused
from nanhunt.backends.onnx.checkpoints import Keeper, still_valid
from nanhunt.backends.onnx.control import run_control
from nanhunt.backends.onnx.kernels import Kernels, NoKernel, Operation
from nanhunt.backends.onnx.shortcuts import REARRANGES, implied_extremes
from nanhunt.backends.onnx.values import Held, Values, arrays_in, conclude, hold
from nanhunt.batch.model import Array, Batch
from nanhunt.distance import beyond_rounding, disagreement
from nanhunt.errors import BadInput
from nanhunt.graph.edits import EditError
from nanhunt.graph.expr import Const
from nanhunt.graph.model import Graph, Site
from nanhunt.trace import Event, Mismatch, Origin, Probe, Raised, Reading, Snapshot, Trace

if TYPE_CHECKING:
    from nanhunt.backends.onnx.backend import OnnxBackend

_MOVES = REARRANGES | {"Gather"}


class _Enough(Exception):
    """Every snapshot that the probe asked for has been taken."""


class Stepper:
    def __init__(self, backend: OnnxBackend, graph: Graph, probe: Probe, seed: int, second: Kernels | None) -> None:
        self.backend, self.graph, self.probe, self.seed, self.second = backend, graph, probe, seed, second
        self.trace = Trace([], [])
        self.current: Event | None = None
        self.turns: dict[str, int] = {}
        self.wide = dtypes.WIDER[probe.widen] if probe.widen else None
        self.narrow = {name for name in dtypes.FLOATS if self.wide and dtypes.is_narrower(name, self.wide)}
        self.measured_weights: dict[str, Held] = {}
        self.ready: dict[str, Held] = {}  # from the span that is under way, for its remaining sites

    def run(self, batch: Batch) -> Trace:
        trace = self.trace
        try:
            with np.errstate(all="ignore"), collector_paused():
                outputs = self._outermost_scope(batch)
        except _Enough:
            return trace
        except (EditError, BadInput):
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            trace.raised = Raised(short_message(error), self.current)
            return trace
        conclude(trace, self.backend.output_names, outputs)
        return trace

    def _outermost_scope(self, batch: Batch) -> list[Held]:
        probe, trace = self.probe, self.trace
        changes_every_site = probe.widen or probe.count_below or probe.compare
        probed = {each.site for each in probe.keep} | {site for site, _ in probe.heal}
        valid = [] if changes_every_site else still_valid(probe.resume, self.graph, probed)
        if valid:
            first, values, trace.events = valid[-1].step, dict(valid[-1].values), list(valid[-1].events)
        else:
            first, values, names = 0, {}, self.graph.parameters[""]
            self._bind(names, [self._input(name, batch) for name in names], values)
        keeper = None if changes_every_site or probed else Keeper(self.graph, valid)
        *steps, (end, _) = self.graph.schedule[""]
        spans = None if changes_every_site else self.backend.spans
        for step, (site, frees) in enumerate(steps[first:], first):
            if spans and (span := spans.starting_at(steps, step, probed)):
                self.ready = span.run([self._read(value, values) for value in span.given])
            made = self._step(site, values)
            freed = [values.pop(value) for value in frees]
            if keeper:
                keeper.count(made, freed)
                if not self.ready:  # within a span, live values lack their arrays
                    keeper.after_step(step, values, trace.events)
            del made, freed
        trace.checkpoints = keeper.checkpoints if keeper else ()
        return self._returned(end, values)

    def _body(self, outer: Values, scope: str, arguments: Sequence[Held]) -> list[Held]:
        own: dict[str, Held] = {}
        self._bind(self.graph.parameters[scope], arguments, own)
        values = ChainMap(own, outer)
        *steps, (end, _) = self.graph.schedule[scope]
        for site, frees in steps:
            self._step(site, values)
            for value in frees:
                del own[value]
        return self._returned(end, values)

    def _step(self, site: Site, values: Values) -> list[Held]:
        # In a wide run, an embedding need not be widened before a few rows are taken from it.
        operands = {name: self._read(value, values, site.op in _MOVES) for name, value in site.refs}
        if site.bodies:
            results = run_control(self.graph, site, operands, partial(self._body, values))
        elif site.plumbing:
            results = self._from_span(site) or list(map(hold, self._execute(site, operands, self.backend.kernels)))
        else:
            results = self._compute(site, operands)
        self._bind(site.outputs, results, values)
        return results

    def _bind(self, names: Sequence[str], results: Sequence[Held], values: Values) -> None:
        for name, held in zip(names, results, strict=True):
            values[name] = held
            if held.reading.dtype and not self.wide:
                self.graph.dtypes[name] = held.reading.dtype

    def _returned(self, end: Site, values: Values) -> list[Held]:
        return [self._read(value, values) for _, value in end.refs]

    def _input(self, name: str, batch: Batch) -> Held:
        held = hold(self._widened(batch.inputs[name]), self.probe.count_below)
        held.reading.origin = Origin("input", name)
        return held

    def _read(self, name: str, values: Values, as_stored: bool = False) -> Held:
        if name in values:
            return values[name]
        backend = self.backend
        array = self.graph.tensors.get(name, (backend.loaded.weights if self.wide else backend.weights)[name])
        as_saved = array is backend.weights[name] and not self.probe.count_below
        known = backend.measured_weights if as_saved else self.measured_weights
        if (held := known.get(name)) is None:
            held = known[name] = hold(array, self.probe.count_below)
            is_constant = array.size == 1 and name in backend.loaded.from_nodes
            held.reading.origin = Origin("constant" if is_constant else "buffer", name)
        return Held(self._widened(array), held.reading) if self.wide and not as_stored else held

    def _widened(self, array: Array) -> Array:
        if self.wide and dtypes.name_of(array.dtype) in self.narrow:
            return self.backend.kernels.widened(array, self.wide)
        return array

    def _compute(self, site: Site, operands: dict[str, Held]) -> list[Held]:
        readings = {name: each.reading for name, each in operands.items()}
        if len(readings) < len(site.operands):
            readings |= _infinite_attributes(site)
        turn = self.turns[site.id] = self.turns.get(site.id, -1) + 1
        self.current = event = Event(len(self.trace.events), site, turn, "forward", readings, [])
        self.trace.events.append(event)
        kept = None
        if self.probe.keep and event.moment in self.probe.keep:
            literals = {name: each.value for name, each in site.operands.items() if isinstance(each, Const)}
            kept = self.trace.kept[event.moment] = Snapshot(
                {name: each.value for name, each in operands.items()} | literals, []
            )
        if not (held := self._from_span(site)):
            results = self._execute(site, operands, self.backend.kernels)
            if self.second and not self.trace.mismatch:
                self._compare(site, operands, results, self.second)
            held = self._measured(site, readings, results)
        for each in held:
            each.reading.producer = event
            event.outputs.append(each.reading)
        self.current = None
        if kept:
            kept.outputs.extend(array for each in results for array in arrays_in(each))
            if len(self.trace.kept) == len(self.probe.keep):
                raise _Enough
        return held

    def _from_span(self, site: Site) -> list[Held]:
        return [self.ready.pop(value) for value in site.outputs] if self.ready else []

    def _measured(self, site: Site, operands: dict[str, Reading], results: list[Any]) -> list[Held]:
        first, count_below = results[0], self.probe.count_below
        if self.probe.heal and (site.id, "forward") in self.probe.heal:
            return [hold(_healed(each), count_below) for each in results]
        if not count_below and (implied := implied_extremes(site.op, operands, first)):
            return [Held(first, Reading(dtypes.name_of(first.dtype), first.shape, *implied))]
        return [hold(each, count_below) for each in results]

    def _execute(self, site: Site, operands: dict[str, Held], kernels: Kernels) -> list[Any]:
        if site.op == "Transpose" and kernels is self.backend.kernels:
            folded = self.backend.transposed_weight(site, next(iter(operands.values())).value)
            if folded is not None:
                return [self._widened(folded)]
        values = {value: operands[name].value for name, value in site.refs}
        for node in self.backend.operations(self.graph, site):
            if self.wide and not node.draws_floats:
                node = node.retyped(self.narrow, self.wide)
            try:
                results = kernels.run(node, [values.get(name) for name in node.inputs], self.seed, bool(self.wide))
            except NoKernel as error:
                raise self._refusal(site, node, error) from error
            if self.wide:
                results = [self._widened(each) if isinstance(each, np.ndarray) else each for each in results]
            values.update(zip(node.outputs, results, strict=True))
        return [values.get(name) for name in site.outputs]

    def _refusal(self, site: Site, node: Operation, error: NoKernel) -> Exception:
        if self.graph is not self.backend.graph or self.wide:
            return EditError(f"ONNX Runtime has no {node.op} for these types")
        return BadInput(
            f"ONNX Runtime cannot run the node {site.name} ({node.op}): {short_message(error)}",
            "Export the model without custom ops, in an opset that this ONNX Runtime supports.",
        )

    def _compare(self, site: Site, operands: dict[str, Held], results: list[Any], second: Kernels) -> None:
        first = results[0]
        if isinstance(first, np.ndarray) and first.dtype.name in dtypes.FLOATS and not site.op.startswith("Random"):
            error = disagreement(first, self._execute(site, operands, second)[0])
            if error > beyond_rounding(first.dtype.name):
                self.trace.mismatch = Mismatch(site, "forward", error, str(second.provider))


def _healed(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.name not in dtypes.FLOATS:
        return value
    return np.asarray(np.nan_to_num(value.astype(np.float64), nan=0.5, posinf=1.0, neginf=-1.0)).astype(value.dtype)


def _infinite_attributes(site: Site) -> dict[str, Reading]:
    return {
        name: Reading("float64", (), each.value, each.value, origin=Origin("constant"))
        for name, each in site.operands.items()
        if isinstance(each, Const) and isinstance(each.value, float) and not math.isfinite(each.value)
    }
