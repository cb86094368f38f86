"""Split a table into entries, where its headings name inputs or the target."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nanhunt.batch.entries import Entry
from nanhunt.batch.model import InputSpec
from nanhunt.batch.names import LABEL_NAMES, parts
from nanhunt.options import Options
from nanhunt.upload.wording import listed, quoted

_ROW_NAMES = ("id", "index")


def split_table(table: Entry, specs: Sequence[InputSpec], options: Options) -> tuple[list[Entry], list[str]]:
    """The entries, and the decisions. The columns that nothing names stay together, under the table's name."""
    headings = table.columns or ()
    owners = [_owner(heading, [spec.name for spec in specs], options) for heading in headings]
    is_one_input = len(specs) == 1 and (owners.count(specs[0].name) < 2 or _width(specs[0]) == len(headings))
    if is_one_input and _width(specs[0]) != 1:
        # x, y, z are three features of an input called x.
        owners = [None if owner == specs[0].name else owner for owner in owners]
    if not any(owners):
        return [table], []
    entries, decisions = [], []
    for owner in dict.fromkeys(owners):
        indices = [index for index, each in enumerate(owners) if each == owner]
        values = table.values[:, indices]
        if owner and len(indices) == 1:
            values = values[:, 0]
        if values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values == values.round()).all():
            values = values.astype(np.int64)  # ids or classes, beside columns with fractions
        columns = tuple(headings[index] for index in indices)
        name = owner or (table.name if table.name not in owners else "other columns")
        entries.append(replace(table, name=name, values=values, stem=None, columns=columns))
        decisions.append(f"Took {quoted(name)} from the table's column {listed(map(quoted, columns))}.")
    return entries, decisions


def _owner(heading: str, inputs: list[str], options: Options) -> str | None:
    """The input or target that has this heading, or this heading less a number: x_0, x.1, x[2], x3."""
    names = [*inputs, *([options.target] if options.target else []), *LABEL_NAMES]
    for spelling in (heading, re.sub(r"[_. \[]?\d{1,9}\]?$", "", heading)):
        for name in names:
            if parts(name) == parts(spelling):
                return name
    return heading if heading.casefold() in _ROW_NAMES else None


def _width(spec: InputSpec) -> int | None:
    if spec.shape is None:
        return None
    return spec.shape[-1] if len(spec.shape) > 1 else 1
