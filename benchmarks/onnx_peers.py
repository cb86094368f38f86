"""ONNX Runtime alone, and the tools that people use with it. No torch is imported."""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.cache import Files
from benchmarks.measure import Cost, cost_of

Arrays = Sequence[np.ndarray]


def load_step(files: Files, device: str) -> Callable[[], Arrays]:
    session, inputs = _session(files.model, device), files.arrays()
    return lambda: session.run(None, inputs)


def first_bad_node(model: onnx.ModelProto, inputs: dict[str, np.ndarray], device: str) -> onnx.NodeProto | None:
    """Marks every value as an output, as Polygraphy does, and looks for NaN and Inf in each."""
    producers = {name: node for node in model.graph.node if node.op_type != "Constant" for name in node.output if name}
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in producers)
    values = _session(model.SerializeToString(), device).run(None, inputs)
    for node, value in zip(producers.values(), values, strict=True):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all():
            return node
    return None


def cost_of_marking(files: Files, device: str) -> Cost:
    return cost_of(lambda: first_bad_node(onnx.load(files.model), files.arrays(), device), device)[0]


def auto_mixed_precision(files: Files, accept: Callable[[Arrays, Arrays], bool]) -> onnx.ModelProto:
    """`accept` is given the fp32 outputs, then a candidate's."""
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    model = onnx.load(files.model)
    _respell_casts(model.graph)
    ort.set_default_logger_severity(3)
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return auto_convert_mixed_precision(model, files.arrays(), accept, keep_io_types=True)


def _respell_casts(graph: onnx.GraphProto) -> None:
    """The converter leaves a Cast to float32 as it is, which makes the graph invalid. A CastLike follows along."""
    for node in graph.node:
        if node.op_type == "Cast" and onnx.helper.get_node_attr_value(node, "to") == onnx.TensorProto.FLOAT:
            graph.initializer.append(onnx.numpy_helper.from_array(np.ones((), np.float32), like := f"{node.name}_like"))
            node.op_type = "CastLike"
            node.input.append(like)
            node.ClearField("attribute")


def _session(model: Path | bytes, device: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    gpu = [] if device == "cpu" else [("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)})]
    return ort.InferenceSession(model, options, [*gpu, "CPUExecutionProvider"])
