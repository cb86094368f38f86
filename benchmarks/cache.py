"""Models and batches are written once, to a folder outside the repository."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.measure import in_fresh_process

ROOT = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "nanhunt-benchmarks", "v1")
Format = Literal["torchscript", "exported", "onnx"]
MODEL_FILES: dict[Format, str] = {"torchscript": "model.pt", "exported": "model.pt2", "onnx": "model.onnx"}
FORMAT_NAMES: dict[Format, str] = {"torchscript": "TorchScript", "exported": "torch.export", "onnx": "ONNX"}
BATCH_FILE = "batch.npz"


class Case(NamedTuple):
    """A model in one format, and its batch."""

    title: str
    format: Format
    variant: str  # tells apart the files of one model
    write: Callable[[Format, Path], None]  # run in a process of its own, so that its memory goes with it

    @property
    def label(self) -> str:
        return f"{self.title}, {FORMAT_NAMES[self.format]}"

    def files(self) -> "Files":
        folder = ROOT / f"{self.variant}-{self.format}"
        if not folder.exists():
            print(f"Writing {folder}", file=sys.stderr)
            ROOT.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=ROOT, prefix=".partial-") as scratch:
                (partial := Path(scratch, folder.name)).mkdir()
                in_fresh_process(self.write, self.format, partial)
                partial.rename(folder)
        return Files(folder / MODEL_FILES[self.format], folder / BATCH_FILE, self.format)


class Files(NamedTuple):
    model: Path
    batch: Path
    format: Format

    def arrays(self) -> dict[str, np.ndarray]:
        with np.load(self.batch) as saved:
            return dict(saved)
