"""Numbers, counts and lists as they read in a sentence."""

import math
from collections.abc import Sequence


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(items: Sequence[object], most: int = 6) -> str:
    names = [str(each) for each in items[:most]] + [f"{len(items) - most} more"] * (len(items) > most)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
