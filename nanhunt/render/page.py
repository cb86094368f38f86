"""The report as one HTML file that works offline."""

import base64
import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from itertools import takewhile
from pathlib import Path
from textwrap import dedent
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from nanhunt.render import charts, wording
from nanhunt.report import Report, Source

_ASSETS = Path(__file__).with_name("assets")
_LINES_BEFORE, _LINES_AFTER = 3, 2
_MOST_CELLS = 128
_MOST_TOKENS_TO_COMPARE = 600  # the comparison is quadratic


def html(report: Report, files_url: str = "./") -> str:
    """Its download links start with `files_url`. By default they work wherever the files lie beside the page."""
    return _render(report, files_url)


def notebook_html(report: Report) -> str:
    """The same page in a frame, which keeps its styles and scripts apart from the notebook's."""
    page = escape(_render(report, files_url=None))
    style = "width:100%;height:46rem;border:0;resize:vertical"
    return f'<iframe title="nanhunt report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _render(report: Report, files_url: str | None) -> str:
    failed_step = report.culprits[0].evidence.step if report.culprits else None
    page = _template().render(
        report=report,
        run=report.run,
        files_url=files_url,
        magnitudes=charts.magnitudes(report.profile),
        history=charts.history(report.history, failed_step),
    )
    return wording.printable(page)


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"default": vars, "separators": (",", ":")}
    environment.filters.update(prose=prose, url_part=lambda name: quote(wording.printable(name), safe=""))
    script = _read("uplot/uPlot.iife.min.js", "charts.js", "report.js")
    environment.globals.update(
        wording=wording,
        distribution=charts.distribution,
        source_lines=_source_lines,
        changes=_changes,
        cells=_cells,
        style=_read("uplot/uPlot.min.css", "report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return environment.get_template("report.html.j2")


def _read(*names: str) -> Markup:
    return Markup("\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names))


def prose(text: str) -> Markup:
    """Escaped text, with `this` set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _source_lines(source: Source) -> list[tuple[int, str]]:
    """The guilty line and its nearest neighbours, numbered, as far as a blank line on either side."""
    known = {number: text for number, text in enumerate(source.context, source.context_start or 1) if text.strip()}
    if source.line not in known:
        return [(source.line, source.code)] if source.code else []
    first = min(takewhile(known.__contains__, range(source.line, source.line - _LINES_BEFORE - 1, -1)))
    numbers = list(takewhile(known.__contains__, range(first, source.line + _LINES_AFTER + 1)))
    return list(zip(numbers, dedent("\n".join(known[number] for number in numbers)).split("\n"), strict=False))


def _changes(text: str, other: str) -> Markup:
    """`text` with what `other` lacks marked. Where the two have little in common, marks would only be noise."""
    tokens, other_tokens = (re.findall(r"[\w.]+|\s+|.", side) for side in (text, other))
    matcher = SequenceMatcher(None, tokens, other_tokens, autojunk=False)
    if len(tokens) + len(other_tokens) > _MOST_TOKENS_TO_COMPARE or matcher.ratio() < 0.4:
        return escape(text)
    spans = [(change, "".join(tokens[start:end])) for change, start, end, _, _ in matcher.get_opcodes() if start < end]
    return Markup().join(span if change == "equal" else Markup("<mark>%s</mark>") % span for change, span in spans)


@dataclass(frozen=True)
class _Cell:
    first: int
    last: int
    failing: int


def _cells(rows: list[int], batch_size: int | None) -> list[_Cell]:
    """The batch as a strip. In a large batch, a cell stands for several rows."""
    size = max(batch_size or 0, max(rows) + 1)
    width = max(-(-size // _MOST_CELLS), 1)
    failing = Counter(row // width for row in rows)
    return [_Cell(first, min(first + width, size) - 1, failing[first // width]) for first in range(0, size, width)]
