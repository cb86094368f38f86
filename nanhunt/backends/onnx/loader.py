"""Reads a model into a flat form: functions inlined, every name unique, and the weights apart as arrays."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from nanhunt.backends.onnx import inline
from nanhunt.batch.model import Array
from nanhunt.errors import BadInput
from nanhunt.upload.wire import Malformed

MAX_DEPTH = 64  # of functions that call functions
_AGAIN = "Export or copy it again."
_CONSTANT_TYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@dataclass
class Loaded:
    proto: onnx.ModelProto  # without initializers and Constant nodes
    weights: dict[str, Array] = field(default_factory=dict)
    from_nodes: dict[str, str] = field(default_factory=dict)  # weights that were Constant nodes, with the node's name
    external: bool = False


def load(path: Path) -> Loaded:
    try:
        source, arrays = inline.read(path)
    except (DecodeError, Malformed) as error:
        raise BadInput(f"{path.name} is damaged or truncated: it does not parse as ONNX.", _AGAIN) from error
    return _Flattener(source, arrays, path.parent).loaded


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.AttributeProto]:
    return (each for each in node.attribute if each.type == onnx.AttributeProto.GRAPH)


class _Flattener:
    def __init__(self, source: onnx.ModelProto, arrays: Mapping[int, Array], folder: Path) -> None:
        self.folder = folder
        self.functions = {(each.domain, each.name, each.overload): each for each in source.functions}
        self.value_names: set[str] = set()
        self.node_names: set[str] = set()
        opsets = {each.domain: each for function in source.functions for each in function.opset_import}
        opsets |= {each.domain: each for each in source.opset_import}
        proto = onnx.ModelProto(
            ir_version=max(source.ir_version, 4),  # from 4 on, an initializer need not be an input too
            opset_import=opsets.values(),
            producer_name=source.producer_name,
            producer_version=source.producer_version,
            doc_string=source.doc_string,
            metadata_props=source.metadata_props,
        )
        self.loaded = Loaded(proto)
        self._graph(source.graph, proto.graph, {}, "", {}, depth=0, arrays=arrays)

    def _graph(
        self,
        source: onnx.GraphProto,
        target: onnx.GraphProto,
        outer: Mapping[str, str],
        prefix: str,
        attributes: Mapping[str, onnx.AttributeProto],
        depth: int,
        arrays: Mapping[int, Array],
    ) -> None:
        names = dict(outer)
        target.name = source.name
        for index, tensor in enumerate(source.initializer):
            names[tensor.name] = _unique(prefix + tensor.name, self.value_names)
            self.loaded.weights[names[tensor.name]] = arrays[index] if index in arrays else self._array(tensor)
        for sparse in source.sparse_initializer:
            names[sparse.values.name] = _unique(prefix + sparse.values.name, self.value_names)
            self.loaded.weights[names[sparse.values.name]] = self._dense(sparse)
        given = {tensor.name for tensor in source.initializer}
        for value in source.input:
            if value.name not in given:
                names[value.name] = _unique(prefix + value.name, self.value_names)
                target.input.add(name=names[value.name], type=value.type)
        for node in source.node:
            self._node(node, target, names, prefix, attributes, depth)
        for value in source.output:
            target.output.add(name=_known(value.name, names), type=value.type if value.HasField("type") else None)

    def _node(
        self,
        node: onnx.NodeProto,
        target: onnx.GraphProto,
        names: dict[str, str],
        prefix: str,
        outer: Mapping[str, onnx.AttributeProto],
        depth: int,
        outputs_as: Mapping[str, str] | None = None,
    ) -> None:
        name = _unique(prefix + (node.name or next(iter(node.output), node.op_type)), self.node_names)
        inputs = [_known(each, names) if each else "" for each in node.input]
        for each in filter(None, node.output):
            names[each] = (outputs_as or {}).get(each) or _unique(prefix + each, self.value_names)
        outputs = [names[each] if each else "" for each in node.output]
        attributes = {
            each.name: outer[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in outer
        }
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            self._call(function, name, inputs, outputs, attributes, target, depth)
        elif node.op_type == "Constant" and (array := self._constant(attributes)) is not None:
            self.loaded.weights[outputs[0]], self.loaded.from_nodes[outputs[0]] = array, name
        else:
            copy = target.node.add(op_type=node.op_type, domain=node.domain, name=name, input=inputs, output=outputs)
            copy.metadata_props.extend(node.metadata_props)
            copy.doc_string = node.doc_string
            for key, attribute in attributes.items():
                added = copy.attribute.add()
                if attribute.type == onnx.AttributeProto.GRAPH:
                    added.type = attribute.type
                    self._graph(attribute.g, added.g, names, prefix, outer, depth, {})
                else:
                    added.CopyFrom(attribute)
                added.name = key

    def _call(
        self,
        function: onnx.FunctionProto,
        caller: str,
        inputs: list[str],
        outputs: list[str],
        attributes: Mapping[str, onnx.AttributeProto],
        target: onnx.GraphProto,
        depth: int,
    ) -> None:
        if depth >= MAX_DEPTH:
            raise BadInput(f"The model's functions nest more than {MAX_DEPTH} deep.", "Inline them when you export.")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        results = dict(zip(function.output, outputs, strict=False))
        attributes = {each.name: each for each in function.attribute_proto} | dict(attributes)
        for node in function.node:
            self._node(node, target, names, f"{caller}/", attributes, depth + 1, results)

    def _constant(self, attributes: Mapping[str, onnx.AttributeProto]) -> Array | None:
        for key, attribute in attributes.items():
            if key == "value":
                return self._array(attribute.t)
            if key in _CONSTANT_TYPES:
                return np.array(helper.get_attribute_value(attribute), _CONSTANT_TYPES[key])
        return None

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            try:
                return numpy_helper.to_array(tensor)
            except (KeyError, TypeError, ValueError) as error:
                raise BadInput(
                    f"The model is damaged: the bytes of {tensor.name!r:.80} do not fit its type and shape.", _AGAIN
                ) from error
        self.loaded.external = True
        place = {entry.key: entry.value for entry in tensor.external_data}  # opening the upload checked these
        dtype, count = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)), math.prod(tensor.dims)
        if not inline.is_plain(dtype) or not count:
            return numpy_helper.to_array(tensor, str(self.folder))
        # Mapped, so that a large model costs no memory of its own.
        mapped = np.memmap(self.folder / place["location"], dtype, "r", int(place.get("offset", 0)), (count,))
        return np.require(np.asarray(mapped), requirements="A").reshape(tensor.dims)

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self._array(sparse.values), self._array(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
        return dense


def _unique(name: str, taken: set[str]) -> str:
    name = name.replace("~", "-")  # edits mark their own values with a tilde
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


def _known(name: str, names: Mapping[str, str]) -> str:
    if name not in names:
        raise BadInput(
            f"The model reads {name!r:.80} before any node computes it.",
            "Sort its nodes topologically, or export it again.",
        )
    return names[name]
