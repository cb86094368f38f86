"""Snippets that carry a repair over to the tools that edit, convert and build ONNX models."""

import re
import shlex

from nanhunt.graph.edits import Widen
from nanhunt.graph.model import Graph

EDITING_WEIGHTS = """\
model = onnx.load("model.onnx")
for tensor in (each for each in model.graph.initializer if each.name in {names!r}):
    value = onnx.numpy_helper.to_array(tensor).copy()
    {change}
    tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))"""
_CONVERTER = """\
# Start from the float32 model. Unlike the bare function, this method drops the casts between two blocked nodes.
import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

model = OnnxModel(onnx.load("model.fp32.onnx"))
model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list={nodes!r})
model.topological_sort()
model.save_model_to_file("model.mixed.onnx")"""
_TRTEXEC = """\
# Not run. TensorRT may fuse and rename layers; its verbose log shows their names.
trtexec --onnx=model.fp32.onnx --fp16 --precisionConstraints=obey \\
  {precisions} \\
  {outputs}"""


def block_lists(graph: Graph, widening: Widen) -> dict[str, str]:
    if widening.dtype != "float32":
        return {}
    nodes = [site.id for site in graph.sites if site.id in widening.sites and site.anchor is None]
    # trtexec splits its list at commas and colons, and takes * as a wildcard.
    layers = ",".join(f"{re.sub(r'[^A-Za-z0-9_./-]', '*', name)}:fp32" for name in nodes)
    flags = {
        "precisions": shlex.quote(f"--layerPrecisions={layers}"),
        "outputs": shlex.quote(f"--layerOutputTypes={layers}"),
    }
    return {"ONNX Runtime converter": _CONVERTER.format(nodes=nodes), "TensorRT": _TRTEXEC.format(**flags)}
