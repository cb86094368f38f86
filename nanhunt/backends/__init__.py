"""The model formats. Each is imported only when a model of its kind is opened."""

from importlib import import_module
from pathlib import Path

from nanhunt.backends.garbage import collector_paused
from nanhunt.backends.interface import Backend
from nanhunt.backends.sources import forget_files
from nanhunt.options import Options

_OPENERS = {
    "torchscript": ("torchscript.backend", "TorchScriptBackend"),
    "exported": ("exported.backend", "ExportedBackend"),
    "onnx": ("onnx.backend", "OnnxBackend"),
    "tape": ("tape", "open_tape"),
}


def open_model(path: Path, format: str, options: Options) -> Backend:
    forget_files()
    module, opener = _OPENERS[format]
    with collector_paused():
        backend: Backend = getattr(import_module(f"{__name__}.{module}"), opener)(path, options)
    return backend
