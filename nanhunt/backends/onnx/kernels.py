"""Runs one node on ONNX Runtime.

A whole session on the CPU widens float16 and drops the casts between nodes, which hides every overflow. A session of
one node rounds its result as a GPU would.
"""

import os
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from nanhunt import dtypes
from nanhunt.backends.onnx.convolutions import Convolutions
from nanhunt.backends.onnx.schemas import TYPE_ATTRIBUTES, type_code, type_name
from nanhunt.backends.onnx.sessions import CPU, Provider, node_session
from nanhunt.backends.onnx.shortcuts import as_view
from nanhunt.batch.model import Array

MAX_THREADS = 8  # each session has its own pool
MAX_SPAN_SESSIONS = 64
_FLOAT = onnx.TensorProto.FLOAT
_type_code = cache(helper.np_dtype_to_tensor_dtype)
_LARGE = 1 << 15  # elements in an operand
# Waking threads for these costs more than it gives, below this size. Any other op has threads at every size, since it
# may round differently with their number, and must round as it does in a span.
_SMALL_IF_EXACT = 1 << 20
_EXACT = frozenset({
    *("Add", "Sub", "Mul", "Div", "Neg", "Relu", "Where", "Cast", "Shape", "Gather"),
    *("Transpose", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Expand"),
})  # fmt: skip


class NoKernel(Exception):
    """ONNX Runtime cannot run this node with these types."""


class Operation:
    """A node, with what a run needs of it read out once: reaching a protobuf's fields takes as long as a small op."""

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto, self.op = proto, proto.op_type
        self.inputs, self.outputs = tuple(proto.input), tuple(proto.output)
        codes = [each.i if each.name in TYPE_ATTRIBUTES else each.t.data_type for each in proto.attribute]
        self.named_types = {name for code in codes if code and (name := type_name(code)) in dtypes.FLOATS}
        self.draws_floats = self.op.startswith("Random")
        self.is_random = _is_random(self.op)
        is_constant = self.op == "Constant" and proto.attribute[0].name == "value"
        self.constant = numpy_helper.to_array(proto.attribute[0].t) if is_constant else None
        attributes = tuple(each.SerializeToString() for each in proto.attribute)
        self.form = self.op, proto.domain, attributes, tuple(map(bool, self.outputs))

    def retyped(self, old: set[str], new: str) -> "Operation":
        """With the types that its attributes name exchanged."""
        if old.isdisjoint(self.named_types):
            return self
        copy = onnx.NodeProto()
        copy.CopyFrom(self.proto)
        for attribute in copy.attribute:
            if attribute.name in TYPE_ATTRIBUTES and attribute.i:
                attribute.i = type_code(new)
            elif attribute.type == onnx.AttributeProto.TENSOR:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(new)))
        return Operation(copy)


class Kernels:
    """Nodes that differ only in their names share a session."""

    def __init__(self, model: onnx.ModelProto, provider: Provider, weights: Iterable[Array] = ()) -> None:
        self.provider = provider
        self._empty = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        self._sessions: dict[Any, ort.InferenceSession | NoKernel] = {}
        self._random_sessions: dict[Any, ort.InferenceSession | NoKernel] = {}
        self._span_sessions: dict[bytes, ort.InferenceSession | None] = {}
        self._threads = min(os.cpu_count() or 1, MAX_THREADS)
        self._convolutions = Convolutions(weights if provider == CPU else (), self._threads)

    def close(self) -> None:
        self._convolutions = Convolutions((), self._threads)
        self._span_sessions.clear()

    def forget_random_state(self) -> None:
        self._random_sessions.clear()

    def run(self, node: Operation, inputs: Sequence[Any], seed: int, lenient: bool = False) -> list[Any]:
        """With `lenient`, a float64 node that has no kernel runs in float32. A narrower one always may."""
        if node.constant is not None:
            return [node.constant]
        if node.op == "Reshape" and (view := as_view(inputs)) is not None:
            return [view]
        types = {dtypes.name_of(each.dtype) for each in inputs if isinstance(each, np.ndarray)} | node.named_types
        if node.draws_floats and (others := types - {"float32"}):  # one seed, one draw in every type
            return self._through_float32(node, inputs, seed, others.pop())
        if "bfloat16" in types:  # NumPy arrays of it cannot be passed
            return self._through_float32(node, inputs, seed, "bfloat16")
        try:
            return self._run(node, inputs, seed)
        except NoKernel:
            other = "float16" if "float16" in types else "float64" if lenient and "float64" in types else None
            if other is None:
                raise
            return self._through_float32(node, inputs, seed, other)

    def widened(self, array: Array, dtype: str) -> Array:
        """A session reuses memory, where NumPy would take fresh pages for a large result."""
        if self.provider != CPU or array.dtype != np.float32 or array.size <= _LARGE:
            return array.astype(dtype)
        result: Array = self._run(_cast_to(dtype), [array], seed=0)[0]
        return result

    def span_session(self, model: onnx.ModelProto) -> ort.InferenceSession | None:
        key, sessions = model.SerializeToString(), self._span_sessions
        if key not in sessions and len(sessions) < MAX_SPAN_SESSIONS:
            try:
                sessions[key] = node_session(model, self.provider, self._threads)
            except Exception:  # ONNX Runtime's errors share no base class
                sessions[key] = None
        return sessions.get(key)

    def empty_model(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        model.graph.name = "nodes"
        return model

    def _through_float32(self, node: Operation, inputs: Sequence[Any], seed: int, dtype: str) -> list[Any]:
        named = {inputs[1].dtype.name} if node.op == "CastLike" else node.named_types
        with np.errstate(over="ignore"):
            inputs = [each.astype(np.float32) if getattr(each, "dtype", None) == dtype else each for each in inputs]
            results = self._run(node.retyped({dtype}, "float32"), inputs, seed)
            if named and dtype not in named:
                return results
            return [each.astype(dtype) if getattr(each, "dtype", None) == np.float32 else each for each in results]

    def _run(self, node: Operation, inputs: Sequence[Any], seed: int) -> list[Any]:
        feeds, packed, largest = {}, False, 0
        for index, each in enumerate(inputs):
            if _is_packed(each):
                packed = True
            elif each is not None:
                feeds[f"in{index}"] = each
            largest = max(largest, getattr(each, "size", 0))
        if node.op == "Conv" and largest > _LARGE and not _is_pointwise(node.proto):
            filters = {name: each for name, each in feeds.items() if name != "in0"}
            if own := self._convolutions.session(node.form, filters, lambda: self._model(node.proto, inputs, None)):
                return list(own.run(None, {"in0": inputs[0]}))
        threads = 1 if node.op in _EXACT and largest <= _SMALL_IF_EXACT else self._threads
        sessions = self._random_sessions if node.is_random else self._sessions
        key = node.form, tuple(map(_type_key, inputs)), threads, node.proto.name if packed or node.is_random else None
        if (session := sessions.get(key)) is None:
            model = self._model(node.proto, inputs, seed if node.is_random else None)
            try:
                session = node_session(model, self.provider, threads)
            except Exception as error:  # ONNX Runtime's errors share no base class
                session = NoKernel(str(error))
            sessions[key] = session
        if isinstance(session, NoKernel):
            raise NoKernel(*session.args)  # anew, since a traceback would keep these operands alive
        results = iter(session.run(None, feeds))
        return [next(results) if name else None for name in node.outputs]

    def _model(self, node: onnx.NodeProto, inputs: Sequence[Any], seed: int | None) -> onnx.ModelProto:
        model = self.empty_model()
        graph = model.graph
        only = graph.node.add(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        only.input.extend("" if each is None else f"in{index}" for index, each in enumerate(inputs))
        only.output.extend(f"out{index}" if name else "" for index, name in enumerate(node.output))
        if seed is not None and "seed" not in {each.name for each in node.attribute}:
            only.attribute.append(helper.make_attribute("seed", float((seed + zlib.crc32(node.name.encode())) % 2**24)))
        for name, value in zip(only.input, inputs, strict=True):
            if _is_packed(value):
                graph.initializer.append(numpy_helper.from_array(value, name))
            elif isinstance(value, list):
                graph.input.append(helper.make_tensor_sequence_value_info(name, _type_key(value)[1], None))
            elif value is not None:
                graph.input.append(helper.make_tensor_value_info(name, _type_key(value), None))
        for name in filter(None, only.output):
            graph.output.add(name=name)
        return model


def keeps_apart(node: onnx.NodeProto) -> bool:
    """Whether the node must stay out of a span, since it may have a session with state or filters of its own."""
    if node.op_type == "Conv":
        return not _is_pointwise(node)
    return _is_random(node.op_type) or node.op_type == "Dropout"


@cache
def _cast_to(dtype: str) -> Operation:
    return Operation(helper.make_node("Cast", ["in"], ["out"], to=type_code(dtype)))


def _is_random(op: str) -> bool:
    return op.startswith("Random") or op in ("Multinomial", "Bernoulli")


def _is_pointwise(convolution: onnx.NodeProto) -> bool:
    """Such a one is a plain product."""
    return any(each.name == "kernel_shape" and each.ints[-1:] == [1] for each in convolution.attribute)


def _is_packed(value: Any) -> bool:
    """Four-bit and eight-bit floating weights can reach ONNX Runtime only inside a model."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _type_key(value: Any) -> Any:
    if isinstance(value, list):
        return "sequence", _type_key(value[0]) if value else _FLOAT
    return None if value is None else _type_code(value.dtype)
