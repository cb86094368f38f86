"""Numbers as programs and spreadsheets spell them."""

import math
import re
from typing import Literal

Mark = Literal[".", ","]

_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "<na>", "null", "none", "-nan(ind)", "nan(ind)", "1.#qnan", "-1.#ind"), math.nan),
    **dict.fromkeys(("#n/a", "#num!", "#div/0!", "#value!"), math.nan),
    **dict.fromkeys(("∞", "+∞", "1.#inf"), math.inf),
    **dict.fromkeys(("-∞", "-1.#inf"), -math.inf),
    "true": 1,
    "false": 0,
}
_TYPOGRAPHY = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "’": "'"})
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?")
    for mark, other in ((".", ","), (",", "."))
}


def parse(cell: str, mark: Mark) -> int | float | None:
    """The value of a cell if `mark` is its decimal mark, or None if it is then no number."""
    if mark == "." and (plain := _plain(cell)) is not None:
        return plain
    text = cell.translate(_TYPOGRAPHY)
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    plain = _plain(text.replace(mark, ".")) if mark == "." or "." not in text else None
    return _WORDS.get(text.lower()) if plain is None else plain


def _plain(text: str) -> int | float | None:
    if "_" in text:  # Python alone reads 1_0 as ten
        return None
    try:
        return int(text) if text.lstrip("+-").isdecimal() and len(text) < 19 else float(text)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return bool(cell) and (parse(cell, ".") is not None or parse(cell, ",") is not None)
