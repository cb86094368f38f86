"""From the paths that a person gave to one model and its batch files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from nanhunt.errors import BadInput
from nanhunt.upload import kinds
from nanhunt.upload.archive import Unpacker
from nanhunt.upload.external import gather_external_data
from nanhunt.upload.kinds import BATCH_FORMATS, MODEL_FORMATS, Kind, ModelFormat, Unusable
from nanhunt.upload.limits import MAX_ZIP_DEPTH
from nanhunt.upload.sniff import identify
from nanhunt.upload.weights import holds_weights, no_model
from nanhunt.upload.wording import shown
from nanhunt.words import listed

# A zip may hold a whole project. Only there do suffixes count, to tell data from notes, scripts and pictures.
_TEXT_DATA_SUFFIXES = ("", ".csv", ".tsv", ".txt", ".dat", ".json", ".jsonl", ".ndjson")
_BINARY_SUFFIXES = (".onnx", ".pt", ".pth", ".pt2", ".npy", ".npz", ".safetensors", ".pb")
_BYSTANDERS = (kinds.UNKNOWN, kinds.PROSE, kinds.EMPTY, kinds.PICTURE, kinds.WEB_PAGE)


@dataclass(frozen=True)
class Upload:
    model: Path
    format: ModelFormat
    batches: tuple[Path, ...]  # none for a tape, which holds its own


@contextmanager
def open_upload(paths: Sequence[Path]) -> Iterator[Upload]:
    """Sort the files by content, or raise BadInput. What had to be unpacked lasts until the block ends."""
    given = [Path(path).absolute() for path in paths]
    with TemporaryDirectory(prefix="nanhunt-") as scratch:
        files: dict[Path, Kind] = {}
        for path in given:
            kind = identify(path)
            files |= _unpack(path, Unpacker(path), scratch, depth=1) if kind == "zip" else {path: kind}
        yield _sort(files, given, scratch)


def _unpack(path: Path, unpacker: Unpacker, scratch: str, depth: int) -> dict[Path, Kind]:
    if depth > MAX_ZIP_DEPTH:
        raise BadInput(f"{shown(path.name)} is nested deeper than the limit of {MAX_ZIP_DEPTH} zips.", "Use one zip.")
    files: dict[Path, Kind] = {}
    for member in unpacker.unpack(path, Path(mkdtemp(dir=scratch))):
        kind = identify(member)
        if kind in ("csv", "json") and member.suffix.lower() not in _TEXT_DATA_SUFFIXES:
            kind = kinds.PROSE
        files |= _unpack(member, unpacker, scratch, depth + 1) if kind == "zip" else {member: kind}
    return files


def _sort(files: dict[Path, Kind], given: list[Path], scratch: str) -> Upload:
    models = [(path, format) for path, kind in files.items() for format in MODEL_FORMATS if kind == format]
    if len(models) > 1:
        names = listed(shown(path.name) for path, _ in models)
        raise BadInput(f"There is more than one model: {names}.", "Give one model at a time, with its batch.")
    if not models:
        raise _first_unusable(files, given) or no_model(files)
    model, format = models[0]
    del files[model]
    if format == "onnx":
        model, data = gather_external_data(model, files, Path(mkdtemp(dir=scratch)))
        files = {path: kind for path, kind in files.items() if path not in data}

    named = {path: kind for path, kind in files.items() if path in given}
    if refusal := _first_unusable(named, given):
        raise refusal
    if format == "tape":
        if named:
            extra = listed(shown(path.name) for path in named)
            raise BadInput(f"{shown(model.name)} is a capture, which holds its own batch.", f"Leave out {extra}.")
        return Upload(model, format, ())
    batches = (*named, *_packed_batches({path: kind for path, kind in files.items() if path not in named}))
    if not batches:
        raise _first_unusable(files, given) or BadInput(
            f"There is no batch to run {shown(model.name)} on.", kinds.SAVE_A_BATCH
        )
    return Upload(model, format, batches)


def _packed_batches(files: dict[Path, Kind]) -> tuple[Path, ...]:
    """The batch files of a zip, without the checkpoints, configurations and logs that lie beside them."""
    batches = [path for path, kind in files.items() if kind in BATCH_FORMATS]
    if len(batches) > 1:
        batches = [path for path in batches if not holds_weights(path, files[path])]
    if any(files[path] in ("npz", "pt", "safetensors") for path in batches):
        batches = [path for path in batches if files[path] not in ("csv", "json")]
    return tuple(batches)


def _first_unusable(files: dict[Path, Kind], given: list[Path]) -> BadInput | None:
    """The refusal of the most telling file. Unknown bytes come last: they may be a damaged model's external data."""
    suspects = [
        (path, kind)
        for path, kind in files.items()
        if isinstance(kind, Unusable)
        and (path in given or kind not in _BYSTANDERS or path.suffix.lower() in _BINARY_SUFFIXES)
    ]
    if not suspects:
        return None
    path, kind = min(suspects, key=lambda suspect: suspect[1] == kinds.UNKNOWN)
    return kind.refusal(shown(path.name))
