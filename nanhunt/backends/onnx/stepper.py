"""Runs a graph site by site, into loops and branches, and records the events."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import MutableMapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from nanhunt import dtypes
from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.backends.onnx.extremes import measure
from nanhunt.backends.onnx.kernels import Kernels, NoKernel, retyped
from nanhunt.batch.model import Array, Batch
from nanhunt.distance import beyond_rounding, disagreement
from nanhunt.errors import BadInput
from nanhunt.graph.edits import EditError
from nanhunt.graph.expr import Const
from nanhunt.graph.model import Graph, Site
from nanhunt.trace import Event, Mismatch, Origin, Probe, Raised, Reading, Result, Snapshot, Trace

if TYPE_CHECKING:
    from nanhunt.backends.onnx.backend import OnnxBackend

_REARRANGES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"})


class Held(NamedTuple):
    value: Any  # an array, or a list of them
    reading: Reading


Values = MutableMapping[str, Held]


class _Enough(Exception):
    """Every snapshot that the probe asked for has been taken."""


class Stepper:
    def __init__(self, backend: OnnxBackend, graph: Graph, probe: Probe, seed: int, second: Kernels | None) -> None:
        self.backend, self.graph, self.probe, self.seed, self.second = backend, graph, probe, seed, second
        self.trace = Trace([], [])
        self.current: Event | None = None
        self.turns = Counter[str]()
        self.wide = dtypes.WIDER[probe.widen] if probe.widen else None
        self.narrow = {name for name in dtypes.FLOATS if self.wide and dtypes.is_narrower(name, self.wide)}
        self.weight_readings: dict[str, Reading] = {}

    def run(self, batch: Batch) -> Trace:
        trace = self.trace
        inputs = [
            self._held(self._widened(batch.inputs[name]), Origin("input", name)) for name in self.graph.parameters[""]
        ]
        try:
            with np.errstate(all="ignore"):
                outputs = self._scope("", inputs, {})
        except _Enough:
            return trace
        except (EditError, BadInput):
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            trace.raised = Raised(short_message(error), self.current)
            return trace
        names = [each.name for each in self.backend.proto.graph.output]
        trace.results = [Result("output", name, each.reading) for name, each in zip(names, outputs, strict=True)]
        arrays = [array for each in outputs for array in _arrays(each.value)]
        trace.read_outputs = lambda: [array for array in arrays if array.dtype.kind != "O"]
        return trace

    def _scope(self, scope: str, arguments: Sequence[Held], outer: Values) -> list[Held]:
        own = dict(zip(self.graph.parameters[scope], arguments, strict=True))
        self._learn_types(own)
        values: Values = ChainMap(own, outer) if scope else own
        *steps, (end, _) = self.graph.schedule[scope]
        for site, frees in steps:
            operands = {name: self._read(value, values) for name, value in site.refs()}
            results = self._control(site, operands, values) if site.bodies else self._compute(site, operands)
            self._learn_types(produced := dict(zip(site.outputs, results, strict=True)))
            own |= produced
            del operands, results, produced
            for value in frees:
                del own[value]
        return [self._read(value, values) for _, value in end.refs()]

    def _learn_types(self, values: Values) -> None:
        if not self.wide:
            self.graph.dtypes.update({name: each.reading.dtype for name, each in values.items() if each.reading.dtype})

    def _read(self, name: str, values: Values) -> Held:
        if name in values:
            return values[name]
        backend = self.backend
        array = self.graph.tensors.get(name, (backend.loaded.weights if self.wide else backend.weights)[name])
        as_saved = array is backend.weights[name] and not self.probe.count_below
        readings = backend.weight_readings if as_saved else self.weight_readings
        if name not in readings:
            readings[name] = measure(array, self.probe.count_below)
            readings[name].origin = Origin(
                "constant" if array.size == 1 and name in backend.loaded.from_nodes else "buffer", name
            )
        return Held(self._widened(array), readings[name])

    def _widened(self, array: Array) -> Array:
        return array.astype(self.wide) if self.wide and array.dtype.name in self.narrow else array

    def _held(self, value: Any, origin: Origin | None = None) -> Held:
        if isinstance(value, np.ndarray):
            reading = measure(value, self.probe.count_below)
        else:  # a sequence counts as one value
            items = [measure(array) for array in _arrays(value)]
            bounds = np.array([(item.low, item.high) for item in items] or [(0.0, 0.0)])
            reading = Reading("", (), float(bounds.min()), float(bounds.max()))
        reading.origin = origin
        return Held(value, reading)

    def _compute(self, site: Site, operands: dict[str, Held]) -> list[Held]:
        if site.plumbing:
            return [self._held(each) for each in self._execute(site, operands, self.backend.kernels)]
        readings = {name: each.reading for name, each in operands.items()} | _infinite_attributes(site)
        self.current = event = Event(len(self.trace.events), site, self.turns[site.id], "forward", readings)
        self.trace.events.append(event)
        self.turns[site.id] += 1
        kept = None
        if event.moment in self.probe.keep:
            literals = {name: each.value for name, each in site.operands.items() if isinstance(each, Const)}
            kept = self.trace.kept[event.moment] = Snapshot(
                {name: each.value for name, each in operands.items()} | literals, []
            )
        results = self._execute(site, operands, self.backend.kernels)
        if self.second and not self.trace.mismatch:
            self._compare(site, operands, results, self.second)
        if (site.id, "forward") in self.probe.heal:
            held = [self._held(_healed(each)) for each in results]
        elif site.op in _REARRANGES and isinstance(results[0], np.ndarray):
            same = next(iter(readings.values()))
            held = [Held(results[0], Reading(same.dtype, results[0].shape, same.low, same.high, tiny=same.tiny))]
        elif site.op == "Relu" and (given := readings["X"]).finite and not self.probe.count_below:
            held = [Held(results[0], Reading(given.dtype, given.shape, max(given.low, 0.0), max(given.high, 0.0)))]
        else:
            held = [self._held(each) for each in results]
        for each in held:
            each.reading.producer = event
            event.outputs.append(each.reading)
        self.current = None
        if kept:
            kept.outputs.extend(array for each in results for array in _arrays(each))
            if len(self.trace.kept) == len(self.probe.keep):
                raise _Enough
        return held

    def _execute(self, site: Site, operands: dict[str, Held], kernels: Kernels) -> list[Any]:
        values = {value: operands[name].value for name, value in site.refs()}
        for node in self.backend.nodes(self.graph, site):
            node = (
                retyped(node, self.narrow, self.wide) if self.wide and not node.op_type.startswith("Random") else node
            )
            try:
                results = kernels.run(
                    node, [values.get(name) for name in node.input], self.seed, lenient=bool(self.wide)
                )
            except NoKernel as error:
                raise self._refusal(site, node, error) from error
            if self.wide:
                results = [self._widened(each) if isinstance(each, np.ndarray) else each for each in results]
            values.update(zip(node.output, results, strict=True))
        return [values.get(name) for name in site.outputs]

    def _refusal(self, site: Site, node: onnx.NodeProto, error: NoKernel) -> Exception:
        if self.graph is not self.backend.graph or self.wide:
            return EditError(f"ONNX Runtime has no {node.op_type} for these types")
        return BadInput(
            f"ONNX Runtime cannot run the node {site.name} ({node.op_type}): {short_message(error)}",
            "Export the model without custom ops, in an opset that this ONNX Runtime supports.",
        )

    def _compare(self, site: Site, operands: dict[str, Held], results: list[Any], second: Kernels) -> None:
        first = results[0]
        if isinstance(first, np.ndarray) and first.dtype.name in dtypes.FLOATS and not site.op.startswith("Random"):
            error = disagreement(first, self._execute(site, operands, second)[0])
            if error > beyond_rounding(first.dtype.name):
                self.trace.mismatch = Mismatch(site, "forward", error, str(second.provider))

    def _control(self, site: Site, operands: dict[str, Held], values: Values) -> list[Held]:
        bodies = {body.rpartition(" ")[2]: body for body in site.bodies}
        if site.op == "If":
            return self._scope(bodies["then_branch" if operands["cond"].value.item() else "else_branch"], [], values)
        if site.op == "Loop":
            return self._loop(site, operands, values)
        if site.op == "Scan":
            return self._scan(site, list(operands.values()), values)
        raise BadInput(
            f"The node {site.name} ({site.op}) runs a subgraph that cannot be traced.",
            "Upload that subgraph as a model.",
        )

    def _loop(self, site: Site, operands: dict[str, Held], values: Values) -> list[Held]:
        limit = operands.pop("M").value.item() if "M" in operands else math.inf
        checks = "cond" in operands
        going = operands.pop("cond") if checks else self._held(np.array(True))
        carried, turns = list(operands.values()), []
        for turn in count():
            if turn >= limit or (checks and not going.value.item()):
                break
            going, *results = self._scope(site.bodies[0], [self._held(np.array(turn)), going, *carried], values)
            carried = results[: len(carried)]
            turns.append(results[len(carried) :])
        return carried + [
            self._stacked([turn[n] for turn in turns], 0) for n in range(len(site.outputs) - len(carried))
        ]

    def _scan(self, site: Site, operands: list[Held], values: Values) -> list[Held]:
        def setting(name: str, index: int) -> int:
            given = self.graph.literal(site, name)
            return int(given[index]) if given else 0

        states = len(operands) - self.graph.literal(site, "num_scan_inputs")
        carried, turns = operands[:states], []
        scanned = [
            np.moveaxis(each.value, setting("scan_input_axes", n), 0)[
                :: -1 if setting("scan_input_directions", n) else 1
            ]
            for n, each in enumerate(operands[states:])
        ]
        for items in zip(*scanned, strict=True):
            slices = [self._held(np.array(item)) for item in items]
            for part, whole in zip(slices, operands[states:], strict=True):
                part.reading.parts = (whole.reading,)
            results = self._scope(site.bodies[0], [*carried, *slices], values)
            carried = results[:states]
            turns.append(results[states:])
        return carried + [
            self._stacked(
                [turn[n] for turn in turns[:: -1 if setting("scan_output_directions", n) else 1]],
                setting("scan_output_axes", n),
            )
            for n in range(len(site.outputs) - states)
        ]

    def _stacked(self, items: list[Held], axis: int) -> Held:
        held = self._held(np.stack([each.value for each in items], axis) if items else np.zeros(0, np.float32))
        held.reading.parts = tuple(each.reading for each in items)
        return held


def _arrays(value: Any) -> list[Array]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, np.ndarray)]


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
