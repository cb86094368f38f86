"""Only what has been saved, loaded again and run is a repair."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nanhunt.analysis.lab import Setup
from nanhunt.analysis.outputs import CLOSE, float_outputs, output_error
from nanhunt.backends.garbage import collector_paused
from nanhunt.batch import bind, read_entries, write_batch
from nanhunt.errors import BadInput
from nanhunt.graph.edits import EditError
from nanhunt.report import Repair
from nanhunt.trace import Probe, Trace


class NotVerified(Exception):
    """The message says why, as a sentence."""


def save_and_verify(start: Setup, result: Setup, folder: Path, batch_files: Sequence[Path]) -> Repair:
    if start.backend.unverifiable:
        raise NotVerified(start.backend.unverifiable)
    repair, written = Repair(), list[Path]()
    before, after = start.options.model_dump(), result.options.model_dump()
    repair.options = {name: value for name, value in after.items() if value != before[name]} or None
    try:
        reloaded = result.but()
        if result.graph is not start.graph:
            with start.lab.apart("saving"), collector_paused():
                written += start.backend.save(result.graph, folder)
                backend = start.backend.reopen(written[0])
            repair.model, *repair.extra_files = (path.name for path in written)
            reloaded = reloaded.but(
                backend=backend, graph=backend.graph, options=backend.options.model_copy(update=repair.options)
            )
        if result.batch is not start.batch:
            written.append(write_batch(result.batch, folder, batch_files))
            repair.batch = written[-1].name
            if start.backend.recorded_batch is None:
                batch = bind(read_entries(written[-1:]), reloaded.backend.signature, reloaded.options)
                reloaded = reloaded.but(batch=replace(batch, sample_ids=None))
        if written:
            _check(reloaded, result)
    except (EditError, BadInput, NotVerified) as error:
        for path in written:
            path.unlink()
        reason = error.cause if isinstance(error, BadInput) else str(error)
        raise NotVerified(f"The repair did not survive saving and loading: {reason.rstrip('.')}.") from error
    return repair


def _check(reloaded: Setup, tried: Setup) -> None:
    trace = reloaded.run(Probe(plain=True))
    if not trace.clean:
        raise NotVerified(trace.raised.message if trace.raised else "it gives NaN or Inf")
    # A runtime has fusions and random draws of its own, so where it differs, the op-by-op run decides.
    if _differs(trace, tried.trace) and (not reloaded.trace.clean or _differs(reloaded.trace, tried.trace)):
        raise NotVerified("its outputs differ from the trial's")


def _differs(trace: Trace, wanted: Trace) -> bool:
    return (output_error(float_outputs(trace), float_outputs(wanted)) or 0.0) > CLOSE
