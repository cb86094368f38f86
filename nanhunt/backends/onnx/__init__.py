"""ONNX models, run node by node on ONNX Runtime's kernels. Nothing here imports torch."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported
