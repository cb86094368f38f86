"""An optimised session against the node-by-node run: it fuses nodes, so it can be wrong where no single kernel is."""

from __future__ import annotations

from bisect import bisect_left
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import onnx

from nanhunt import dtypes
from nanhunt.backends.onnx.sessions import Provider, whole_session
from nanhunt.batch.model import Array, Batch
from nanhunt.distance import beyond_rounding, disagreement
from nanhunt.graph.model import Graph
from nanhunt.trace import Event, Mismatch, Probe, Trace

if TYPE_CHECKING:
    from nanhunt.backends.onnx.backend import OnnxBackend

_ACCUMULATED = 4  # a whole graph gathers more rounding than one op


def run_optimised(model: Path, provider: Provider, batch: Batch) -> list[Array]:
    """The second executor."""
    outputs: list[Array] = whole_session(str(model), provider).run(None, batch.inputs)
    return outputs


def find_fusion_mismatch(
    backend: OnnxBackend, graph: Graph, batch: Batch, trace: Trace, provider: Provider
) -> Mismatch | None:
    """Cuts the model short after ever earlier nodes, so that what comes before the cut is still fused."""
    with TemporaryDirectory() as folder:
        path = backend.save(graph, Path(folder))[0]
        if not any(_excess(*pair) for pair in zip(run_optimised(path, provider, batch), trace.outputs, strict=False)):
            return None
        model = onnx.load(path, load_external_data=False)
        produced = {name: node for node in model.graph.node for name in node.output}

        def error_at(event: Event) -> float:
            model.graph.ClearField("output")
            model.graph.output.add(name=event.site.outputs[0])
            path.write_bytes(model.SerializeToString())
            wanted = backend.run(graph, batch, backend.options, Probe(keep=frozenset({event.moment})))
            return _excess(run_optimised(path, provider, batch)[0], wanted.kept[event.moment].outputs[0])

        events = [
            event
            for event in trace.events
            if event.site.outputs[0] in produced and event.outputs and event.outputs[0].dtype in dtypes.FLOATS
        ]
        # A node on a side branch may agree after an earlier one has not, so go on from the first found to its operands.
        found = events[min(bisect_left(events, True, key=lambda event: error_at(event) > 0), len(events) - 1)]
        while earlier := next((each for each in _feeding(found, events) if error_at(each)), None):
            found = earlier
        detail = "(run alone, on the same operands, the node agrees, so a fusion is the likely cause)"
        return Mismatch(found.site, "forward", error_at(found), f"the optimised session on {provider}", detail)


def _feeding(event: Event, events: list[Event]) -> list[Event]:
    producers = {reading.producer for reading in event.operands.values()}
    return [each for each in events if each in producers]


def _excess(got: Array, wanted: Array) -> float:
    """Their disagreement, or 0 if rounding explains it."""
    if getattr(got, "dtype", None) is None or wanted.dtype.name not in dtypes.FLOATS:
        return 0.0
    error = disagreement(got, wanted)
    return error if error > _ACCUMULATED * beyond_rounding(wanted.dtype.name) else 0.0
