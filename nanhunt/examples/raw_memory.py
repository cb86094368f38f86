"""An input buffer from `empty()` is only partly filled. Fresh CPU pages hold zeros; reused GPU memory does not."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

_GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
classifier (float[batch, 64] embedding) => (float[batch, 10] probabilities) {
    ["/hidden/Gemm"] hidden = Gemm(embedding, hidden_weight)
    ["/hidden/Relu"] active = Relu(hidden)
    ["/head/Gemm"] logits = Gemm(active, head_weight)
    ["/head/Softmax"] probabilities = Softmax(logits)
}
"""


def write(folder: Path) -> list[Path]:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(_GRAPH)
    for name, shape in (("hidden_weight", (64, 32)), ("head_weight", (32, 10))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))

    # What an allocator hands back: an earlier tensor's small integers, and bits with no pattern.
    leftovers = random.integers(0, 0x7F80_0000, (8, 64), np.uint32)
    leftovers[:, ::2] = random.integers(0, 50_000, (8, 32))
    embedding = random.standard_normal((8, 64), np.float32)
    embedding[5:] = leftovers[5:].view(np.float32)  # the last batch was short, so these rows were never written
    embedding[5:, 1::16] = np.finfo(np.float32).min  # the remains of an attention mask

    model_path, batch_path = folder / "classifier.onnx", folder / "batch.npz"
    onnx.save(model, model_path)
    np.savez(batch_path, embedding=embedding)
    return [model_path, batch_path]
