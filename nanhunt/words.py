"""Numbers, counts and lists as they read in a sentence."""

import math
from collections.abc import Iterable


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(items: Iterable[object], most: int = 12) -> str:
    names = [str(each) for each in items]
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    *rest, last = names or ["nothing"]
    return f"{', '.join(rest)} and {last}" if rest else last
