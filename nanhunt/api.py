"""`nanhunt.diagnose`."""

import os
import random
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from nanhunt import render
from nanhunt.analysis.lab import Lab, Setup
from nanhunt.backends import open_model
from nanhunt.backends.garbage import few_full_collections
from nanhunt.batch import bind, read_entries
from nanhunt.diagnosis import investigate
from nanhunt.errors import BadInput, CouldNotFinish
from nanhunt.options import Options, parse_options
from nanhunt.progress import OnProgress
from nanhunt.report import Report
from nanhunt.upload import Upload, open_upload

__all__ = ["diagnose"]

_HEAVY_IMPORTS = {
    "onnx": ("nanhunt.backends.onnx.backend", "numpy.ma"),
    "torch": (
        *("nanhunt.backends.torchscript.backend", "nanhunt.backends.exported.backend", "nanhunt.backends.tape"),
        *("torch._dynamo", "torch.export.pt2_archive._package", "torch._export.serde.serialize"),
        *("torch.export._unlift", "torch._inductor.ir", "torch.fx.experimental.validator", "numpy.ma"),
    ),
}


def diagnose(
    model: Any,
    *batch: Any,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Report:
    """Find why `model` gives NaN or Inf on `batch`, and a fix that is shown to work.

    `model` and `batch` are paths, in any order, or `model` is one zip that holds everything. `model` may also be a
    live `nn.Module`, with tensors or dicts of them as the batch. `options` are the fields of `nanhunt.options.Options`.

    With `out`, that folder receives `report.json`, `report.html` and the repaired files. Without it the repair is still
    verified, but its files are not kept. Raises BadInput if the files or options are at fault, and CouldNotFinish if no
    verdict was reached.
    """
    settings = parse_options(options)
    lab = Lab(progress, settings.time_budget)
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())  # some libraries draw from it as they are imported
        stack.enter_context(few_full_collections())
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="nanhunt-")))
        folder = scratch if out is None else _output_folder(Path(out))
        try:
            upload = _open(model, batch, settings, scratch, stack)
            backend = open_model(upload.model, upload.format, settings)
            stack.callback(backend.close)
            bound = backend.recorded_batch or bind(read_entries(upload.batches), backend.signature, backend.options)
            name = upload.model.name if isinstance(model, str | os.PathLike) else type(model).__name__
            report = investigate(
                Setup(lab, backend, backend.graph, bound, backend.options), name, folder, upload.batches
            )
        except MemoryError as error:
            raise CouldNotFinish("The diagnosis ran out of memory. Try a smaller batch that still fails.") from error
    if out is not None:
        (folder / "report.json").write_text(report.to_json(), encoding="utf-8")
        (folder / "report.html").write_text(render.html(report), encoding="utf-8")
    return report


def warm_up(kind: Literal["torch", "onnx"]) -> None:
    """Imports what a job of this kind would, and starts no thread, so that the caller may fork afterwards."""
    for module in _HEAVY_IMPORTS[kind]:
        import_module(module)
    render.html(Report(verdict="healthy", summary=""))


def _open(model: Any, batch: tuple[Any, ...], options: Options, scratch: Path, stack: ExitStack) -> Upload:
    if not isinstance(model, str | os.PathLike):
        return Upload(import_module("nanhunt.capture.live").record(model, batch, options, scratch), "tape", ())
    if not all(isinstance(each, str | os.PathLike) for each in batch):
        raise BadInput(
            "A model file takes its batch as files too.",
            "Save the batch with torch.save or numpy.savez, and pass the path.",
        )
    return stack.enter_context(open_upload([Path(each) for each in (model, *batch)]))


def _output_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"The output folder cannot be made: {error}.", "Choose another one.") from error
    return folder
