"""ONNX Runtime sessions, set up to be many and short-lived."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from nanhunt.batch.model import Array

CPU = "CPUExecutionProvider"
Provider = str | tuple[str, dict[str, Any]]


def whole_session(path: str, provider: Provider) -> ort.InferenceSession:
    """With the optimiser on, as users load a model."""
    return _session(path, _options(), provider)


def node_session(model: onnx.ModelProto, provider: Provider, threads: int) -> ort.InferenceSession:
    options = _options()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # as listed: a span measures a value while it is cached
    return _session(model.SerializeToString(), options, provider)


def session_with_weights(model: onnx.ModelProto, weights: Mapping[str, Array], threads: int) -> ort.InferenceSession:
    """An optimised session on the CPU, in which these float32 inputs are constants. They bypass protobuf."""
    graph, options = model.graph, _options()
    inputs = [each for each in graph.input if each.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
    for name, array in weights.items():
        tensor = graph.initializer.add(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
    values = [ort.OrtValue.ortvalue_from_numpy(each) for each in weights.values()]
    options.add_external_initializers(list(weights), values)
    options.intra_op_num_threads = threads
    return _session(model.SerializeToString(), options, CPU)


def release_memory() -> None:
    """Hands back what the shared arena holds unused. ONNX Runtime does that only at the end of a run."""
    given, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in ("in", "out"))
    graph = helper.make_graph([helper.make_node("Neg", ["in"], ["out"])], "nothing", [given], [result])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    shrinking = ort.RunOptions()
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    node_session(model, CPU, 1).run(None, {"in": np.zeros((), np.float32)}, shrinking)


@cache
def _share_an_arena() -> None:
    """A result then reuses the memory of earlier ones. Fresh pages cost as much as most ops do."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # the calling program has made one
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def _options() -> ort.SessionOptions:
    _share_an_arena()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy every weight
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next session has threads of its own
    return options


def _session(model: bytes | str, options: ort.SessionOptions, provider: Provider) -> ort.InferenceSession:
    return ort.InferenceSession(model, options, [CPU] if provider == CPU else [provider, CPU])
