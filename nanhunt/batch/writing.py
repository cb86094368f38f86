"""Save a repaired batch in a form that its owner can load without nanhunt."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nanhunt.batch.model import Array, Batch
from nanhunt.batch.readers.arrays import ORDER_KEY
from nanhunt.batch.tensors import is_borrowed, to_tensor
from nanhunt.upload.sniff import identify


def write_batch(batch: Batch, folder: Path, like: Sequence[Path]) -> Path:
    """Write batch.fixed.pt or .safetensors if the files `like` are of that kind, and otherwise .npz.

    An npz file cannot name bfloat16, so safetensors takes its place for a batch that holds any.
    """
    arrays = {batch.entry_names.get(name, name): values for name, values in batch.inputs.items()}
    if batch.target is not None:
        arrays.setdefault(batch.target_name, batch.target)
    kinds = {identify(Path(path)) for path in like}
    if any(values.dtype.hasobject for values in arrays.values()):
        return _write_npz(arrays, folder)
    if kinds == {"pt"}:
        return _write_pt(arrays, folder)
    if kinds == {"safetensors"} or any(is_borrowed(values.dtype) for values in arrays.values()):
        return _write_safetensors(arrays, folder)
    return _write_npz(arrays, folder)


def _write_npz(arrays: dict[str, Array], folder: Path) -> Path:
    path = folder / "batch.fixed.npz"
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez cannot take an entry called "file"
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values.astype(str) if values.dtype.hasobject else values, allow_pickle=False)
    return path


def _write_pt(arrays: dict[str, Array], folder: Path) -> Path:
    import torch

    path = folder / "batch.fixed.pt"
    torch.save({name: to_tensor(values) for name, values in arrays.items()}, path)
    return path


def _write_safetensors(arrays: dict[str, Array], folder: Path) -> Path:
    import safetensors.numpy

    path = folder / "batch.fixed.safetensors"
    contiguous = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, metadata={ORDER_KEY: json.dumps(list(arrays))}))
    return path
