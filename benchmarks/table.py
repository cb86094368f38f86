"""What a benchmark is given and gives, and the Markdown that is printed."""

import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.cache import Case


class Settings(NamedTuple):
    device: str
    quick: bool
    chosen_rounds: int | None

    def rounds(self, usual: int) -> int:
        return self.chosen_rounds or (1 if self.quick else usual)


class Row(NamedTuple):
    measure: str
    measured: str
    target: str
    met: bool
    beside: str = ""


Job = tuple[str, Callable[[], list[Row]]]  # the case's label, and what measures it
HEADER = "| Measure | Case | Measured | Target | Result | Beside |\n|---|---|---|---|---|---|"


def each_case(
    measure: Callable[[Case, Settings], list[Row]], cases: Iterable[Case], settings: Settings
) -> Iterator[Job]:
    return ((case.label, partial(measure, case, settings)) for case in cases)


def at_most(measure: str, ratio: float, limit: float, figures: str, beside: str = "") -> Row:
    return Row(measure, f"{ratio:.2f}× ({figures})", f"≤ {limit:g}×", ratio <= limit, beside)


def against(seconds: float, baseline: float) -> str:
    return f"{seconds:.2f} s against {baseline:.2f} s"


def megabytes(size: int, baseline: int) -> str:
    return f"{size / 1e6:,.0f} MB against {baseline / 1e6:,.0f} MB"


def markdown(label: str, row: Row) -> str:
    cells = (row.measure, label, row.measured, row.target, "met" if row.met else "**missed**", row.beside)
    return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"


def hardware(device: str) -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    if device != "cpu":
        parts.append(import_module("torch").cuda.get_device_name(device))
    libraries = ", ".join(
        f"{name} {import_module(name).__version__}" for name in ("torch", "onnxruntime", "transformers")
    )
    return f"{', '.join(parts)}; Python {platform.python_version()}, {libraries}."
