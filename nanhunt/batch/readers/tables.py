"""CSV as programs and spreadsheets save it: one row for each sample."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanhunt.batch.entries import Entries, Entry
from nanhunt.batch.readers.numerals import Mark, is_number, parse
from nanhunt.batch.readers.text import read_text
from nanhunt.errors import BadInput
from nanhunt.upload.wording import listed, quoted

_DELIMITERS = "\t;,| "  # on a tie, the earlier
_SAMPLE_ROWS = 50
_INDEX_HEADINGS = ("", "unnamed: 0")  # as pandas and R write them


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_csv(path: Path, name: str) -> Entries:
    text = read_text(path, name).rstrip("\x1a")
    try:
        delimiter = max(_DELIMITERS, key=lambda each: _fit(text, each))
        table = _Table(name, delimiter, _rows(text, delimiter))
    except csv.Error as error:
        raise BadInput(f"{name} cannot be read as CSV: {error}.", "Check its quotes, or save it again.") from None
    table.drop_empty_rows()
    table.take_headings()
    table.check_widths()
    table.drop_columns_without_values()
    return Entries((table.to_entry(),), tuple(table.decisions))


def _rows(text: str, delimiter: str, limit: int | None = None) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in islice(filter(None, reader), limit)]


def _fit(text: str, delimiter: str) -> float:
    """The share of cells that this delimiter turns into numbers, if it splits the rows of numbers at all."""
    try:
        rows = [row.cells for row in _rows(text[: 1 << 20], delimiter, _SAMPLE_ROWS)]
    except csv.Error:
        return -1
    numbers = [sum(map(is_number, cells)) for cells in rows if len(cells) > 1]
    if not any(numbers):
        return 0 if delimiter == ";" else -1  # one column
    return sum(numbers) / sum(len(list(filter(None, cells))) for cells in rows if any(map(is_number, cells)))


@dataclass
class _Table:
    name: str
    delimiter: str
    rows: list[_Row]
    headings: list[str] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)

    def drop_empty_rows(self) -> None:
        # pandas writes a row of NaN just as a spreadsheet writes an empty one, so this is worth a sentence.
        if unclear := [str(row.line) for row in self.rows if not any(row.cells)]:
            self.decisions.append(f"Skipped the rows of {self.name} whose cells are all empty: line {listed(unclear)}.")
        self.rows = [row for row in self.rows if any(row.cells)]

    def take_headings(self) -> None:
        """Titles and comments come first, then perhaps a row of headings, then the samples."""
        widths = Counter(_filled(row.cells) for row in self.rows if any(map(is_number, row.cells)))
        if not widths:
            raise BadInput(f"{self.name} holds no rows of numbers.", "Give one row of numbers for each sample.")
        typical = next(
            row for row in reversed(self.rows) if _filled(row.cells) == max(widths, key=lambda w: (widths[w], w))
        )
        start = next(index for index, row in enumerate(self.rows) if row is typical or _is_like(row, typical))
        above, self.rows = self.rows[:start], self.rows[start:]
        if self._is_numbered_heading():
            above.append(self.rows.pop(0))
            self.decisions.append(f"Read line {above[-1].line} of {self.name} as column numbers, not as a sample.")
        width = len(self.rows[0].cells)
        if above and _filled(above[-1].cells) >= max(_filled(typical.cells) - 1, min(width, 2)):
            cells = above.pop().cells
            cells[0] = cells[0].lstrip("# ")  # as numpy.savetxt writes it
            self.headings = [""] * (_filled(typical.cells) - len(cells)) + cells  # R gives its index no heading
        if above:
            lines = listed(str(row.line) for row in above)
            self.decisions.append(f"Skipped the text above the table in {self.name}: line {lines}.")

    def _is_numbered_heading(self) -> bool:
        """pandas heads unnamed columns 0, 1, 2, and writes every float with a fraction."""
        first, *rest = (row.cells for row in self.rows)
        has_index = first[0] == ""
        if not rest or first[has_index:] != [str(number) for number in range(len(first) - has_index)]:
            return False
        return has_index or (len(first) > 1 and not any(cell.lstrip("-").isdecimal() for row in rest for cell in row))

    def check_widths(self) -> None:
        width = max(_filled(self.headings), *(_filled(row.cells) for row in self.rows))
        for row in self.rows:
            if len(row.cells) < width:
                usual = Counter(len(each.cells) for each in self.rows).most_common(1)[0][0]
                odd = next((each for each in self.rows if len(each.cells) != usual), row)
                raise BadInput(
                    f"Line {odd.line} of {self.name} has {len(odd.cells)} cells, where the table has "
                    f"{usual if len(odd.cells) != usual else width}: {quoted(self.delimiter.join(odd.cells))}.",
                    "Give every row the same number of cells, and remove notes and totals.",
                )
            del row.cells[width:]
        self.headings = (self.headings + [""] * width)[:width]

    def drop_columns_without_values(self) -> None:
        """Margins, the index, and columns of text."""
        kept, dropped = [], []
        for index, heading in enumerate(self.headings):
            cells = [row.cells[index] for row in self.rows]
            if not heading and not any(cells):
                continue
            is_index = index == 0 and any(self.headings) and heading.lower() in _INDEX_HEADINGS
            is_text = any(cells) and not any(
                re.match(r"[-+−(]?[$€£]?[.,]?\d+([.,]\d+)*\s?[%)$€£]?$", c) or is_number(c) for c in cells
            )
            if is_index or is_text:
                dropped.append(quoted(heading) if heading else f"column {index + 1}")
            else:
                kept.append(index)
        if dropped:
            self.decisions.append(f"Left out the index and text columns of {self.name}: {listed(dropped)}.")
        self.headings = [self.headings[index] for index in kept]
        self.rows = [_Row(row.line, [row.cells[index] for index in kept]) for row in self.rows]

    def to_entry(self) -> Entry:
        mark = self._decimal_mark()
        values = [[parse(cell, mark) for cell in row.cells] for row in self.rows]
        for row, numbers in zip(self.rows, values, strict=True):
            if None in numbers:
                raise BadInput(
                    f"Line {row.line} of {self.name} has {quoted(row.cells[numbers.index(None)])}, "
                    "which is not a number like the others.",
                    "Write plain numbers with one kind of decimal mark, and remove notes and totals.",
                )
        if holed := [str(row.line) for row in self.rows if "" in row.cells]:
            self.decisions.append(f"Read the empty cells of {self.name} as NaN: line {listed(holed)}.")
        if mark == ",":
            self.decisions.append(f"Read the commas in {self.name} as decimal marks.")
        return Entry("", np.array(values), typed=False, columns=tuple(self.headings))

    def _decimal_mark(self) -> Mark:
        """The first cell that can be read only one way decides. 1,234 and 1.234 can be read both ways."""
        doubtful = None
        for row in self.rows:
            for cell in row.cells:
                if "," in cell or "." in cell:
                    with_point, with_comma = parse(cell, "."), parse(cell, ",")
                    if (with_point is None) != (with_comma is None):
                        return "," if with_point is None else "."
                    if with_point is not None and "#" not in cell:
                        doubtful = doubtful or (row.line, cell)
        if doubtful is None:
            return "."
        line, cell = doubtful
        mark: Mark = "," if "," in cell else "."
        if (mark == ",") != (self.delimiter == ";" and len(self.headings) > 1 or mark == "," and self.delimiter == ";"):
            raise BadInput(
                f"Line {line} of {self.name} has {quoted(cell)}, which is ambiguous: "
                f"it may mean {parse(cell, '.')} or {parse(cell, ',')}.",
                "Save the file with commas between cells, decimal points and no thousands separators.",
            )
        return mark


def _filled(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell), 0)


def _is_like(row: _Row, typical: _Row) -> bool:
    """True for a sample, even a faulty one, and false for a title or for headings."""
    cells = [cell for cell, other in zip(row.cells, typical.cells, strict=False) if cell and is_number(other)]
    is_titled = bool(row.cells[0]) and not is_number(row.cells[0]) and _filled(row.cells) < _filled(typical.cells)
    return not is_titled and 2 * sum(map(is_number, cells)) >= max(len(cells), 1)
