"""Runs one node on ONNX Runtime.

A whole session on the CPU widens float16 and drops the casts between nodes, which hides every overflow. A session of
one node rounds its result as a GPU would.
"""

import os
import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from nanhunt import dtypes
from nanhunt.backends.onnx.schemas import TYPE_ATTRIBUTES, type_code, type_name

CPU = "CPUExecutionProvider"
Provider = str | tuple[str, dict[str, Any]]
MAX_THREADS = 8  # each session has its own pool
_FLOAT = onnx.TensorProto.FLOAT
_type_code = cache(helper.np_dtype_to_tensor_dtype)
_SMALL = 1 << 15  # elements, below which threads cost more than they give


def new_session(
    model: bytes | str, provider: Provider, optimised: bool = False, threads: int = 0
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy every weight
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(
        model, options, list(dict.fromkeys([provider, CPU])) if isinstance(provider, str) else [provider, CPU]
    )


class NoKernel(Exception):
    """ONNX Runtime cannot run this node with these types."""


class Kernels:
    """Nodes that differ only in their names share a session."""

    def __init__(self, model: onnx.ModelProto, provider: Provider) -> None:
        self.provider = provider
        self._empty = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        self._sessions: dict[Any, ort.InferenceSession | NoKernel] = {}
        self._threads = min(os.cpu_count() or 1, MAX_THREADS)

    def forget_random_state(self) -> None:
        self._sessions = {key: session for key, session in self._sessions.items() if key[0] is None}

    def run(self, node: onnx.NodeProto, inputs: Sequence[Any], seed: int, lenient: bool = False) -> list[Any]:
        """With `lenient`, a float64 node that has no kernel runs in float32. A narrower one always may."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [numpy_helper.to_array(node.attribute[0].t)]
        types = {dtypes.name_of(each.dtype) for each in inputs if isinstance(each, np.ndarray)} | set(
            _named_types(node)
        )
        if node.op_type.startswith("Random") and (others := types - {"float32"}):  # one seed, one draw in every type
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

    def _through_float32(self, node: onnx.NodeProto, inputs: Sequence[Any], seed: int, dtype: str) -> list[Any]:
        stand_in = retyped(node, {dtype}, "float32")
        named = _named_types(node)
        if node.op_type == "CastLike":
            named = [inputs[1].dtype.name]
        with np.errstate(over="ignore"):
            inputs = [each.astype(np.float32) if getattr(each, "dtype", None) == dtype else each for each in inputs]
            results = self._run(stand_in, inputs, seed)
            if named and dtype not in named:
                return results
            return [each.astype(dtype) if getattr(each, "dtype", None) == np.float32 else each for each in results]

    def _run(self, node: onnx.NodeProto, inputs: Sequence[Any], seed: int) -> list[Any]:
        random = node.op_type.startswith("Random") or node.op_type in ("Multinomial", "Bernoulli")
        packed = any(_is_packed(each) for each in inputs)
        large = any(getattr(each, "size", 0) > _SMALL for each in inputs)
        key = (
            node.name if random else None,
            node.name if packed else None,
            node.op_type,
            node.domain,
            tuple(each.SerializeToString() for each in node.attribute),
            tuple(_type_key(each) for each in inputs),
            tuple(map(bool, node.output)),
            large,
        )
        if key not in self._sessions:
            self._sessions[key] = self._session(node, inputs, seed if random else None, self._threads if large else 1)
        session = self._sessions[key]
        if isinstance(session, NoKernel):
            raise session
        feeds = {f"in{index}": each for index, each in enumerate(inputs) if each is not None and not _is_packed(each)}
        results = iter(session.run(None, feeds))
        return [next(results) if name else None for name in node.output]

    def _session(self, node: onnx.NodeProto, inputs: Sequence[Any], seed: int | None, threads: int) -> Any:
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        graph = model.graph
        graph.name = "node"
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
        try:
            return new_session(model.SerializeToString(), self.provider, threads=threads)
        except Exception as error:  # ONNX Runtime's errors share no base class
            return NoKernel(str(error))


def retyped(node: onnx.NodeProto, old: set[str], new: str) -> onnx.NodeProto:
    """The node with the types that its attributes name exchanged."""
    if old.isdisjoint(_named_types(node)):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for attribute in copy.attribute:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i:
            attribute.i = type_code(new)
        elif attribute.type == onnx.AttributeProto.TENSOR:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(new)))
    return copy


def _named_types(node: onnx.NodeProto) -> list[str]:
    codes = [each.i if each.name in TYPE_ATTRIBUTES else each.t.data_type for each in node.attribute]
    return [name for code in codes if code and (name := type_name(code)) in dtypes.FLOATS]


def _is_packed(value: Any) -> bool:
    """Four-bit and eight-bit floating weights can reach ONNX Runtime only inside a model."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _type_key(value: Any) -> Any:
    if isinstance(value, list):
        return "sequence", _type_key(value[0]) if value else _FLOAT
    return None if value is None else _type_code(value.dtype)
