"""Results on standard output, and progress on standard error: a live line, or in a log one line for each stage."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nanhunt.progress import Progress

Show = Callable[[str, str], None]  # a stage, and how far it has come


def print_result(text: str, encoding: str | None = None) -> None:
    """A reader that leaves early, as `head` does, must not change the exit status."""
    try:
        sys.stdout.buffer.write(f"{text}\n".encode(encoding or sys.stdout.encoding, "replace"))
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits


def describe(progress: Progress) -> tuple[str, str]:
    detail = "".join(filter(str.isprintable, progress.detail))
    return progress.stage, f"{detail} (trial {progress.trials})" if progress.trials else detail


@contextmanager
def progress_display() -> Iterator[Show]:
    if not sys.stderr.isatty():
        seen = set()

        def log_stage(stage: str, _detail: str) -> None:
            if stage not in seen:
                seen.add(stage)
                print(f"nanhunt: {stage}", file=sys.stderr)

        yield log_stage
        return

    from rich import progress as bars
    from rich.console import Console

    text = bars.TextColumn("{task.description}", markup=False)
    columns = (bars.SpinnerColumn(), bars.TimeElapsedColumn(), text)
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        line = live.add_task("starting", total=None)
        yield lambda stage, detail: live.update(line, description=f"{stage} {detail}")
