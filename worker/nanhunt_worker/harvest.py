"""Take what a child left in its scratch folder. The upload may have written any of it."""

import os
import stat
from pathlib import Path

from nanhunt import render
from nanhunt.progress import Progress
from nanhunt.report import Report
from nanhunt_worker.child.protocol import Ending, Order
from nanhunt_worker.disk import remove, sync, write_atomically
from nanhunt_worker.records import REPORT_HTML, REPORT_JSON, Result, is_plain_name
from nanhunt_worker.settings import MB

MAX_NOTE_BYTES = 64 << 10
MAX_REPORT_BYTES = 32 * MB
LOG_TAIL_BYTES = 4000


class Unusable(Exception):
    """The child's output is not what it should be."""


def read_progress(order: Order) -> Progress | None:
    try:
        return Progress.model_validate_json(_read(order.progress, MAX_NOTE_BYTES))
    except (Unusable, ValueError):
        return None


def read_ending(order: Order) -> Ending | None:
    try:
        ending = Ending.model_validate_json(_read(order.ending, MAX_NOTE_BYTES))
    except (Unusable, ValueError):
        return None
    if ending.state == "done":
        return Ending(state="done")
    error = ending.error or "No reason was given."
    for folder in (order.upload, order.temp, order.out):
        error = error.replace(f"{folder}/", "")
    return Ending(state=ending.state, error="".join(char for char in error if char.isprintable() or char == "\n"))


def read_log_tail(order: Order) -> str:
    try:
        return _read(order.log, LOG_TAIL_BYTES, tail=True).decode(errors="replace")
    except Unusable:
        return ""


def publish(order: Order, destination: Path) -> Result:
    """Move the repaired files to `destination`, and write the report there anew. The child must be dead."""
    if order.out.is_symlink():
        raise Unusable("its folder is a link")
    try:
        report = Report.model_validate_json(_read(order.out / REPORT_JSON, MAX_REPORT_BYTES))
    except ValueError:
        raise Unusable(f"{REPORT_JSON} does not fit the schema") from None
    repair = report.repair
    named = [repair.model, repair.batch, *repair.extra_files] if repair else []
    repaired = list(dict.fromkeys(name for name in named if name is not None))
    if not all(is_plain_name(name) and name.lower() not in (REPORT_JSON, REPORT_HTML) for name in repaired):
        raise Unusable("a repaired file has a bad name")
    if sum(_size(order.out / name) for name in repaired) > order.max_file_bytes:
        raise Unusable("the repaired files are over the limit NANHUNT_MAX_OUTPUT_MB")

    remove(destination)  # from an attempt that was killed here
    destination.mkdir()
    for name in repaired:
        path = (order.out / name).rename(destination / name)
        path.chmod(0o644)
        sync(path)
    write_atomically(destination / REPORT_JSON, report.to_json())
    write_atomically(destination / REPORT_HTML, render.html(report))
    files = [REPORT_JSON, REPORT_HTML, *repaired]
    return Result(state="done", verdict=report.verdict, summary=report.summary[:1000], files=files)


def _size(path: Path) -> int:
    try:
        return _checked(path.name, path.lstat())
    except OSError:
        raise Unusable(f"{path.name} is missing") from None


def _read(path: Path, limit: int, tail: bool = False) -> bytes:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            size = _checked(path.name, os.fstat(file.fileno()))
            if size > limit and not tail:
                raise Unusable(f"{path.name} is over {limit} bytes")
            file.seek(max(0, size - limit))
            return file.read(limit)
    except OSError:
        raise Unusable(f"{path.name} is missing, or not a plain file") from None


def _checked(name: str, facts: os.stat_result) -> int:
    if not stat.S_ISREG(facts.st_mode) or facts.st_nlink > 1:
        raise Unusable(f"{name} is not a plain file")
    return facts.st_size
