"""CSV as programs and spreadsheets save it: one row for each sample."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanhunt.batch.entries import Column, Entries, Entry
from nanhunt.batch.readers.numerals import Mark, is_number, parse
from nanhunt.batch.readers.text import read_text
from nanhunt.errors import BadInput
from nanhunt.upload.wording import quoted
from nanhunt.words import listed

_DELIMITERS = "\t;,| "  # on a tie, the earlier
_SAMPLE_ROWS = 50
_INDEX_HEADINGS = ("", "unnamed: 0")  # as pandas and R write them
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?")
_AMOUNT = re.compile(r"[-+−(]?[$€£]?[.,]?\d[\d.,]*\s?[-%)$€£]?")  # meant as a number, so refused and not left out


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
    table.refuse_totals()
    table.drop_columns_without_values()
    return Entries((table.to_entry(),), tuple(table.decisions))


def _rows(text: str, delimiter: str, limit: int | None = None) -> list[_Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(
        map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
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
            self.decisions.append(
                f"Skipped the empty rows of {self.name} (line {listed(unclear)}); write nan in those that are samples."
            )
        self.rows = [row for row in self.rows if any(row.cells)]

    def take_headings(self) -> None:
        """Titles and comments come first, then perhaps headings and units, then the samples."""
        typical = self._typical_row()
        start = next(index for index, row in enumerate(self.rows) if row is typical or _is_like(row, typical))
        above, self.rows = self.rows[:start], self.rows[start:]
        if self._is_numbered_heading():
            above.append(self.rows.pop(0))
            self.decisions.append(f"Read line {above[-1].line} of {self.name} as headings, not as a sample.")
        width = _filled(typical.cells)
        if wide := [row for row in above if self._spans(row, width)]:
            # Units repeat or leave gaps, and come second; a title over one column comes first.
            row = wide[-1] if width == 1 else max(wide, key=lambda row: len(set(row.cells[:width]) - {""}))
            above.remove(row)
            cells = row.cells[1:] if row.cells[0] == "#" and _filled(row.cells) > width else row.cells
            headings = [cells[0].lstrip("# "), *cells[1:]]  # numpy.savetxt writes them as a comment
            self.headings = [""] * (width - len(headings)) + headings  # R gives its index no heading
        elif above:
            self._refuse_split_decimals(above[-1])
        if above:
            lines = listed(str(row.line) for row in above)
            self.decisions.append(f"Skipped the text above the table in {self.name} (line {lines}).")

    def _spans(self, row: _Row, width: int) -> bool:
        """True if the row heads every column, or all but the last, or all but an index as R writes it."""
        if _filled(row.cells) >= width:
            return True
        if _filled(row.cells) < max(width - 1, 2) or not row.cells[0]:
            return False
        first_column = [each.cells[0] for each in self.rows]
        is_index = first_column == [str(number + 1) for number in range(len(self.rows))] or _is_text(first_column)
        return len(row.cells) >= width or is_index

    def _typical_row(self) -> _Row:
        """The last row of numbers that has the commonest width."""
        numeric = [row for row in self.rows if any(map(is_number, row.cells))]
        if not numeric:
            raise BadInput(f"{self.name} holds no rows of numbers.", "Give one row of numbers for each sample.")
        widths = Counter(_filled(row.cells) for row in numeric)
        commonest = max(widths, key=lambda width: (widths[width], width))
        return next(row for row in reversed(numeric) if _filled(row.cells) == commonest)

    def _is_numbered_heading(self) -> bool:
        """pandas heads unnamed columns 0, 1, 2, and writes every float with a fraction."""
        first, *rest = (row.cells for row in self.rows)
        has_index = first[0] == ""
        numbered = list(takewhile(is_number, first[has_index:]))
        if not (rest and numbered) or numbered != [str(number) for number in range(len(numbered))]:
            return False
        named = list(zip(first, rest[0], strict=False))[has_index + len(numbered) :]
        if any(is_number(heading) for heading, _ in named):
            return False
        if has_index or any(heading and is_number(below) for heading, below in named):
            return len(numbered) > 1 or has_index
        return len(numbered) > 1 and not any(cell.lstrip("-").isdecimal() for row in rest for cell in row)

    def _refuse_split_decimals(self, above: _Row) -> None:
        """Under a single heading, 0,5 may be one number or two."""
        lines = [",".join(row.cells) for row in self.rows]
        if self.delimiter == "," and len(above.cells) == 1 and all(re.fullmatch(r"-?\d+,\d+", line) for line in lines):
            raise BadInput(
                f"Line {self.rows[0].line} of {self.name} has {quoted(lines[0])}, "
                "which is ambiguous under one heading: it may be one number or two.",
                "Write decimal points, or give each column a heading.",
            )

    def check_widths(self) -> None:
        width = max(_filled(self.headings), *(_filled(row.cells) for row in self.rows))
        if not any(self.headings) and len(self.rows[0].cells) > width:  # a margin, or pandas' column of NaN
            self.decisions.append(f"Left out the empty cells that end every row of {self.name}.")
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

    def refuse_totals(self) -> None:
        *rest, last = self.rows
        for index, cell in enumerate(last.cells):
            if _SUMMARY.fullmatch(cell) and not any(_SUMMARY.fullmatch(row.cells[index]) for row in rest):
                raise BadInput(
                    f"Line {last.line} of {self.name} has {quoted(cell)}, so it seems to be a summary, not a sample.",
                    "Remove that line, or rename it if it is a sample.",
                )

    def drop_columns_without_values(self) -> None:
        """Margins, the index, and columns of text."""
        kept: list[int] = []
        dropped: list[str] = []
        is_headed = any(self.headings)
        for index, heading in enumerate(self.headings):
            cells = [row.cells[index] for row in self.rows]
            if not heading and not any(cells) and (is_headed or not kept):
                continue
            is_index = is_headed and not kept and not dropped and heading.lower() in _INDEX_HEADINGS
            if is_index or _is_text(cells):
                dropped.append(quoted(heading) if heading else f"column {index + 1}")
            else:
                kept.append(index)
        if dropped:
            self.decisions.append(f"Left out {listed(dropped)} of {self.name}: an index or text.")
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
            self.decisions.append(f"Read the empty cells of {self.name} as NaN (line {listed(holed)}).")
        if mark == ",":
            self.decisions.append(f"Read the commas in {self.name} as decimal marks.")
        columns = tuple(
            Column(heading, all(isinstance(numbers[index], int) for numbers in values))
            for index, heading in enumerate(self.headings)
        )
        return Entry("", np.array(values), typed=False, columns=columns)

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
        expects_commas = self.delimiter == ";" and len(self.headings) > 1
        if (mark == ",") != expects_commas:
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
    opens_with_text = bool(row.cells[0]) and not is_number(row.cells[0])
    is_short = _filled(row.cells) < _filled(typical.cells)
    if opens_with_text and is_short and (is_number(typical.cells[0]) or len(row.cells) < len(typical.cells)):
        return False  # such as "Exported, 2024"
    cells = [cell for cell, other in zip(row.cells, typical.cells, strict=False) if cell and is_number(other)]
    return 2 * sum(map(is_number, cells)) >= max(len(cells), 1)


def _is_text(cells: list[str]) -> bool:
    """True if there are words, and nothing that was meant as a number."""
    has_digits = any(re.search(r"\d", cell) and (is_number(cell) or _AMOUNT.fullmatch(cell)) for cell in cells)
    return not has_digits and not all(is_number(cell) for cell in cells if cell)
