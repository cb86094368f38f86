"""A capture on disk: a zip of one JSON manifest and one safetensors file. Reading it runs no code."""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError

from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.capture.format import VERSION, Capture, Manifest
from nanhunt.errors import BadInput, NanhuntError

MANIFEST = "nanhunt-capture.json"
TENSORS = "tensors.safetensors"
MAX_MANIFEST_BYTES = 512 * 2**20
_AGAIN = "Use the zip as nanhunt.watch wrote it, and the release of PyTorch that you trained with."


def write_capture(capture: Capture, path: Path) -> None:
    """The file appears whole or not at all."""
    tensors = {name: part for key, tensor in capture.tensors.items() for name, part in _parts(key, tensor).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        loose, packed = Path(scratch, TENSORS), Path(scratch, "capture")
        safetensors.torch.save_file(tensors, loose)
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr(MANIFEST, capture.manifest.model_dump_json(exclude_none=True), zipfile.ZIP_DEFLATED)
            archive.write(loose, TENSORS)
        packed.replace(path)


def read_capture(path: Path) -> Capture:
    with refusing_damage(path), zipfile.ZipFile(path) as archive:
        manifest = _parse(_member(archive, MANIFEST, MAX_MANIFEST_BYTES), path)
        # Weights hardly compress, so a member far larger than its zip is no capture.
        stored = safetensors.torch.load(_member(archive, TENSORS, 2**26 + 10 * path.stat().st_size))
        return Capture(
            manifest, {key: _whole(key, stored).to(dtype=each.dtype) for key, each in manifest.tensors.items()}
        )


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """What a capture holds goes to zipfile, safetensors, NumPy and torch, which object to it in many ways."""
    try:
        yield
    except NanhuntError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise BadInput(f"{path.name} is not a usable capture: {short_message(error).rstrip('.')}.", _AGAIN) from error


def _parts(key: int, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    parts = {str(key): tensor.detach()}
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        parts = {
            str(key): sparse.values(),
            f"{key}.indices": sparse.indices(),
            f"{key}.size": torch.tensor(sparse.shape),
        }
    return {name: part.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, part in parts.items()}


def _whole(key: int, stored: dict[str, torch.Tensor]) -> torch.Tensor:
    if f"{key}.indices" not in stored:
        return stored[str(key)]
    size = stored[f"{key}.size"].tolist()
    return torch.sparse_coo_tensor(stored[f"{key}.indices"], stored[str(key)], size, check_invariants=True)


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    size = archive.getinfo(name).file_size
    if size > limit:
        raise ValueError(f"{name} unpacks to {size:,} bytes, over the limit of {limit:,}")
    with archive.open(name) as member:
        return member.read(size)


def _parse(text: bytes, path: Path) -> Manifest:
    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        faults = error.errors()
    for fault in faults:
        if fault["loc"] == ("version",):
            raise BadInput(
                f"{path.name} is a capture of version {fault['input']!r:.20}, and this nanhunt reads {VERSION}.",
                "Install the release of nanhunt that wrote it, or a later one.",
            )
    where = ".".join(map(str, faults[0]["loc"])) or MANIFEST
    raise BadInput(f"{path.name} is a damaged capture, at {where:.100}: {faults[0]['msg']:.200}.", _AGAIN)
