"""nanhunt's speed, memory and accuracy, each beside its peers in the same run: `python -m benchmarks`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the peers import onnxruntime before nanhunt can say so
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
