"""Runs consecutive sites in one session, which also takes the extremes of their large values.

The kernels and the rounding are those of one-node sessions. But the threads stay awake, and share the measuring.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from nanhunt.backends.onnx.kernels import MAX_THREADS, Kernels
from nanhunt.backends.onnx.schemas import axes_are_an_input, opset_of, type_code
from nanhunt.backends.onnx.shortcuts import CARRIES_EXTREMES, carried_extremes
from nanhunt.backends.onnx.values import Held, hold
from nanhunt.graph.model import Site
from nanhunt.trace import Reading

Step = tuple[Site, list[str]]  # with the values that nothing reads after it
_REDUCTIONS = "ReduceMin", "ReduceMax", "ReduceSum"  # the first two pass over a NaN, which only the sum shows


class Span:
    def __init__(self, steps: list[Step], types: Mapping[str, str], large: Mapping[str, int], kernels: Kernels) -> None:
        self.steps, self._types, self._kernels = steps, types, kernels
        made = {value: site for site, _ in steps for value in site.outputs}
        freed = {value for _, frees in steps for value in frees}
        self.given = list({value: None for site, _ in steps for _, value in site.refs if value not in made})
        self._large = {value: site for value, site in made.items() if value in large}
        self._returned = [value for value in made if value not in large or value not in freed]
        # A reduction gives each thread whole rows.
        self._rows = {
            value: math.gcd(large[value], MAX_THREADS)
            for value, site in self._large.items()
            if types[value] == "float32" and site.op not in CARRIES_EXTREMES
        }
        # Numbered, so that the layers of a model can share a session.
        self._names = {value: f"v{index}" for index, value in enumerate((*self.given, *made))}

    def run(self, given: Sequence[Held]) -> dict[str, Held]:
        """Every result, a large one without its array unless a later site reads it.

        Empty if the sites must be stepped: over a NaN, an empty value, or an error, whose site is then known.
        """
        if any(each.reading.nan for each in given) or self._session is None:
            return {}
        try:
            outputs = self._session.run(None, {f"v{index}": each.value for index, each in enumerate(given)})
        except Exception:  # ONNX Runtime's errors share no base class
            return {}
        remaining = iter(outputs)
        arrays = {value: next(remaining) for value in self._returned}
        shapes = {value: tuple(next(remaining).tolist()) for value in self._large}
        lows, highs, sums = next(remaining).reshape(3, -1).tolist() if self._rows else ([], [], [])
        results = {value: hold(array) for value, array in arrays.items() if value not in shapes}
        known = {value: each.reading for value, each in (*zip(self.given, given, strict=True), *results.items())}
        if any(map(math.isnan, sums)) or any(each.nan for each in known.values()) or not all(map(all, shapes.values())):
            return {}
        for value, site in self._large.items():
            reading = known[value] = Reading(self._types[value], shapes[value])
            if rows := self._rows.get(value):
                reading.low, reading.high = min(lows[:rows]), max(highs[:rows])
                del lows[:rows], highs[:rows]
            elif site.op in CARRIES_EXTREMES:
                reading.low, reading.high = carried_extremes(site.op, known[site.refs[0][1]])
            results[value] = Held(arrays.get(value), reading)
        return results

    @cached_property
    def _session(self) -> ort.InferenceSession | None:
        names, model = self._names, self._kernels.empty_model()
        graph = model.graph
        for value in self.given:
            graph.input.append(helper.make_tensor_value_info(names[value], type_code(self._types[value]), None))
        for site, _ in self.steps:
            node = site.native.proto
            inputs, outputs = ([names.get(each, "") for each in side] for side in (node.input, node.output))
            graph.node.add(
                op_type=node.op_type, domain=node.domain, attribute=node.attribute, input=inputs, output=outputs
            )
            for value in site.outputs:
                graph.node.extend(self._measuring(value, model))
        outputs = [names[value] for value in self._returned] + [f"{names[value]} Shape" for value in self._large]
        if self._rows:
            parts = [f"{names[value]} {op}" for op in _REDUCTIONS for value in self._rows]
            graph.node.append(helper.make_node("Concat", parts, ["reductions"], axis=0))
            outputs.append("reductions")
        constants = {f"{rows} rows": [rows, -1] for rows in sorted(set(self._rows.values()))} | {"axes": [1]}
        for name, numbers in constants.items():
            graph.initializer.append(numpy_helper.from_array(np.array(numbers, np.int64), name))
        for name in outputs:
            graph.output.add(name=name)
        return self._kernels.span_session(model)

    def _measuring(self, value: str, model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
        name = self._names[value]
        if value in self._large:
            yield onnx.NodeProto(op_type="Shape", input=[name], output=[f"{name} Shape"])
        if rows := self._rows.get(value):
            yield onnx.NodeProto(op_type="Reshape", input=[name, f"{rows} rows"], output=[f"{name} rows"])
            for op in _REDUCTIONS:
                if axes_are_an_input(op, opset_of(model)):
                    yield onnx.NodeProto(op_type=op, input=[f"{name} rows", "axes"], output=[f"{name} {op}"])
                else:
                    yield helper.make_node(op, [f"{name} rows"], [f"{name} {op}"], axes=[1])
