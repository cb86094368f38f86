"""ONNX models from ONNX's own text syntax, or from PyTorch's exporters."""

import io
import zlib

import numpy as np
import onnx
import torch


def graph(body, *, opset=17, inputs="", weights="", constants="", functions="", **values):
    """A model in which `body` makes `z` of `h`, between a stem without bias and a head.

    The stem holds decoys, as the PyTorch one does. `weights` declares further initializers, which are random unless
    `values` gives them. Nodes have no names, so each goes by its first output.
    """
    declared = ", ".join(filter(None, ["float[8,8] w_in, float[8,3] w_out, float[8] spread", weights]))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": {opset}, "local": 1]>
        net (float[N,8] x{inputs and ", "}{inputs}, {declared}) => (float[N,3] y)
        <float one = {{1}}{constants and ", "}{constants}> {{
            stem_exp = Exp(spread)  stem_sum = Add(stem_exp, one)  stem_log = Log(stem_sum)  stem_root = Sqrt(stem_log)
            projected = MatMul(x, w_in)  h = Div(projected, stem_root)
            {body}
            y = MatMul(z, w_out)
        }} {functions}""")
    first_weight = 1 + inputs.count("[")
    for each in model.graph.input[first_weight:]:
        shape = [dim.dim_value for dim in each.type.tensor_type.shape.dim]
        noise = np.random.default_rng(zlib.crc32(each.name.encode())).normal(0, 0.3, shape)
        array = np.asarray(values.get(each.name, noise), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, each.name))
    del model.graph.input[first_weight:]
    del model.graph.value_info[:]
    return model


def exported(module, batch, **how):
    inputs, names = tuple(batch.values()), list(batch)
    if how["dynamo"]:
        return torch.onnx.export(module.eval(), inputs, input_names=names, verbose=False, **how).model_proto
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, input_names=names, **how)
    return onnx.load_from_string(file.getvalue())
