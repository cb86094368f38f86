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
    text = cell if cell.isascii() else cell.translate(_TYPOGRAPHY)
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if "_" in text:  # Python alone reads 1_0 as ten
        return None
    if mark == "." or "." not in text:
        try:
            return int(text) if text.lstrip("+-").isdecimal() and len(text) < 19 else float(text.replace(mark, "."))
        except ValueError:
            pass
    return _WORDS.get(text.lower())


def is_number(cell: str) -> bool:
    return bool(cell) and (parse(cell, ".") is not None or parse(cell, ",") is not None)
