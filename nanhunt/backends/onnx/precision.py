"""Converts a whole model to another floating type, as the usual converters do. Inputs and outputs keep theirs."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from nanhunt import dtypes
from nanhunt.backends.onnx.loader import Loaded, subgraphs
from nanhunt.backends.onnx.schemas import TYPE_ATTRIBUTES, accepts, opset_of, type_code
from nanhunt.batch.model import Array

_DEFAULTS_TO_FLOAT = frozenset({"RandomNormal", "RandomUniform"})


def saturate(array: Array, dtype: str) -> Array:
    """Finite values stay finite and nonzero ones nonzero, as in ONNX Runtime's converter."""
    if not dtypes.is_narrower(dtype, array.dtype.name):
        return array.astype(dtype)
    limits = dtypes.limits(dtype)
    kept = np.copysign(np.clip(np.abs(array), limits.smallest, limits.largest), array)
    return np.where(np.isfinite(array) & (array != 0), kept, array).astype(dtype)


def convert(loaded: Loaded, dtype: str) -> dict[str, Array]:
    """Changes the proto in place, and returns the converted weights."""
    sources = dtypes.HALVES if dtype == "float32" else {"float32", *dtypes.HALVES} - {dtype}
    converter = _Converter(loaded, {type_code(each) for each in sources}, dtype)
    graph = loaded.proto.graph
    weights = {
        name: saturate(each, dtype) if each.dtype.name in sources else each for name, each in loaded.weights.items()
    }
    inputs = {each.name: f"{each.name}_{dtype}" for each in graph.input if converter.converts(each)}
    outputs = {each.name: f"{each.name}_{dtype}" for each in graph.output if converter.converts(each)}
    outputs = {name: inner for name, inner in outputs.items() if name not in inputs and name not in weights}
    nodes = [_cast(name, inner, converter.code) for name, inner in inputs.items()]
    nodes += converter.nodes(graph, inputs | outputs)
    nodes += [
        _cast(outputs[each.name], each.name, each.type.tensor_type.elem_type)
        for each in graph.output
        if each.name in outputs
    ]
    _set_nodes(graph, nodes)
    return weights | {name: loaded.weights[name] for name in converter.stay_wide}


class _Converter:
    def __init__(self, loaded: Loaded, sources: set[int], dtype: str) -> None:
        self.loaded, self.sources, self.dtype, self.code = loaded, sources, dtype, type_code(dtype)
        self.stay_wide: set[str] = set()
        inferred = onnx.shape_inference.infer_shapes(_with_weights_as_inputs(loaded))
        self.floats = _floats(inferred.graph, sources)

    def converts(self, value: onnx.ValueInfoProto) -> bool:
        return value.type.tensor_type.elem_type in self.sources

    def nodes(self, graph: onnx.GraphProto, renamed: Mapping[str, str]) -> list[onnx.NodeProto]:
        nodes = []
        for node in graph.node:
            self._attributes(node, renamed)
            before, after = self._casts_around(node, renamed)
            nodes += [*before, node, *after]
        return nodes

    def _attributes(self, node: onnx.NodeProto, renamed: Mapping[str, str]) -> None:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(onnx.helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float32))))
        if node.op_type in _DEFAULTS_TO_FLOAT and "dtype" not in {each.name for each in node.attribute}:
            node.attribute.append(onnx.helper.make_attribute("dtype", onnx.TensorProto.FLOAT))
        for attribute in node.attribute if self._accepts(node, 0, output=True) else ():
            if attribute.name in TYPE_ATTRIBUTES and attribute.i in self.sources:
                attribute.i = self.code
            elif attribute.type == onnx.AttributeProto.TENSOR and attribute.t.data_type in self.sources:
                attribute.t.CopyFrom(numpy_helper.from_array(saturate(numpy_helper.to_array(attribute.t), self.dtype)))
        for body in (each.g for each in subgraphs(node)):
            _set_nodes(body, self.nodes(body, renamed))
            for value in (*body.input, *body.output):
                value.name = renamed.get(value.name, value.name)
                if self.converts(value):
                    value.type.tensor_type.elem_type = self.code

    def _casts_around(self, node: onnx.NodeProto, renamed: Mapping[str, str]) -> tuple[list[onnx.NodeProto], ...]:
        """An operand that the standard does not allow in the new type is computed in float32."""
        before, after = [], []
        for index, name in enumerate(list(node.input)):
            node.input[index] = renamed.get(name, name)
            if name in self.floats and not self._accepts(node, index):
                if name in self.loaded.weights and self._accepts(node, 0) and self._is_only_reader(name):
                    self.stay_wide.add(name)  # such as Resize's scales, which rounding would change
                else:
                    before.append(_cast(node.input[index], f"{node.name}_input{index}", onnx.TensorProto.FLOAT))
                    node.input[index] = before[-1].output[0]
        for index, name in enumerate(list(node.output)):
            node.output[index] = renamed.get(name, name)
            if name in self.floats and not self._accepts(node, index, output=True):
                after.append(_cast(f"{node.name}_output{index}", node.output[index], self.code))
                node.output[index] = after[-1].input[0]
        return before, after

    def _accepts(self, node: onnx.NodeProto, index: int, output: bool = False) -> bool:
        return accepts(node.op_type, node.domain, opset_of(self.loaded.proto, node.domain), index, self.dtype, output)

    def _is_only_reader(self, name: str) -> bool:
        readers = [node for node in self.loaded.proto.graph.node if name in node.input]
        return len({node.op_type for node in readers}) == 1


def _with_weights_as_inputs(loaded: Loaded) -> onnx.ModelProto:
    """Type inference needs only their types, and fails on a model of over 2 GB."""
    model = onnx.ModelProto()
    model.CopyFrom(loaded.proto)
    for name, array in loaded.weights.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, type_code(array.dtype.name), None))
    return model


def _floats(graph: onnx.GraphProto, sources: set[int]) -> set[str]:
    values = (*graph.input, *graph.value_info, *graph.output)
    found = {each.name for each in values if each.type.tensor_type.elem_type in sources}
    return found.union(*(_floats(body.g, sources) for node in graph.node for body in subgraphs(node)))


def _cast(source: str, result: str, code: int) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", [source], [result], name=f"{result}_cast", to=code)


def _set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)
