"""`nanhunt diagnose` and `nanhunt submit`, which differ only in where the work is done."""

import gc
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import nanhunt
from nanhunt import render
from nanhunt.errors import BadInput
from nanhunt.options import parse_options
from nanhunt.report import Report
from nanhunt_app.cli.arguments import given_options
from nanhunt_app.cli.display import describe, print_result, progress_display
from nanhunt_app.cli.status import Status, status_of
from nanhunt_worker.records import REPORT_HTML

if TYPE_CHECKING:
    from nanhunt_app.contract import Job

YOUNG_OBJECTS = 100_000  # at the default of a few hundred, collecting takes a tenth of the time to import torch


def diagnose(args: Namespace) -> Status:
    options = parse_options(given_options(args))
    _make_folders(args)
    gc.set_threshold(YOUNG_OBJECTS)
    with _stdout_to_stderr(), progress_display() as show:
        report = nanhunt.diagnose(
            *args.files,
            out=args.out,
            progress=lambda now: show(*describe(now)),
            **options.model_dump(exclude_unset=True),
        )
    return _present(report, args)


def submit(args: Namespace) -> Status:
    from nanhunt_app.client import Client

    def show_job(job: "Job") -> None:
        if job.progress:
            show(*describe(job.progress))
        elif job.position:
            show(f"job {job.id} is queued", f"at place {job.position}")

    _make_folders(args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job cancels ours too
    with Client(args.url, args.token) as client, progress_display() as show:
        report = client.diagnose(
            *args.files,
            out=args.out,
            timeout=args.timeout,
            on_upload=lambda sent, size: show(f"uploading {size / 1e6:.1f} MB", f"{sent / size:.0%}"),
            on_job=show_job,
            **given_options(args),
        )
    return _present(report, args)


def _make_folders(args: Namespace) -> None:
    """Fail before the work, not after it."""
    for folder in (args.out, *(path.parent for path in (args.sarif, args.junit, args.markdown) if path)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"Cannot make the folder {folder}: {error.strerror}.", "Choose another place.") from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """A model may print, from C++ too, and standard output is for the report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _present(report: Report, args: Namespace) -> Status:
    if args.sarif:
        args.sarif.write_text(render.sarif(report, args.fail_on), encoding="utf-8")
    if args.junit:
        args.junit.write_text(render.junit(report, args.fail_on), encoding="utf-8")
    if args.markdown:
        args.markdown.write_text(render.markdown(report), encoding="utf-8")
    if args.json:
        print_result(report.to_json(), "utf-8")
    else:
        from rich.console import Console

        with (console := Console()).capture() as rendered:
            console.print(render.terminal(report))
        print_result(f"{rendered.get()}\nFull report: {args.out / REPORT_HTML}")
    return status_of(report, args.fail_on)
