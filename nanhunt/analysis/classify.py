"""Why a guilty op failed, as its values show."""

import math

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis.births import Suspect
from nanhunt.analysis.closeup import Closeup
from nanhunt.graph import vocabulary as ops

_LINEAR = frozenset(
    {"mul", "add", "sub", "sum", "mean", "to", "typeas", "expand", "embedding", "layernorm", "batchnorm", "mseloss"}
)
_SPREADS = frozenset({"std", "var", "stdmean", "varmean", "cov"})


def classify(suspect: Suspect, view: Closeup) -> tuple[str, str | None]:
    """The cause code, and the name of the operand that broke the op."""
    event, kind = view.event, view.event.site.kind
    tainted = next((name for name, each in event.operands.items() if not each.finite), None)
    first = next(iter(view.floats), None)
    if suspect.role in ("raised", "mixes", "constant"):
        cause = {"raised": "rejected-value", "mixes": "unmasked-missing-value", "constant": "non-finite-constant"}
        return cause[suspect.role], tainted or first
    if kind in ops.UNINITIALISED:
        return "uninitialised-memory", None
    singular = _singularity(view)
    if view.backward:
        if singular and (singular[1] != tainted or tainted is None):
            return "singular-gradient", singular[1]
        if tainted:
            return "undefined-on-infinity", tainted
        incoming = max((each.magnitude for each in view.backward.operands.values()), default=0.0)
        large = max(incoming, _largest(view)[1]) > dtypes.limits(view.dtype).largest ** 0.5
        return (
            ("gradient-overflow", _largest(view)[0])
            if large
            or kind in (*ops.PRODUCTS, *_LINEAR)
            or (event.site.meaning and not any(each.nan for each in view.backward.outputs))
            else ("singular-gradient", first)
        )
    if singular:
        return singular
    if tainted and any(each.nan for each in event.outputs):
        if "softmax" in kind or "attention" in kind:
            return "fully-masked-row", tainted
        return ("zero-times-infinity" if kind in ("mul", *ops.PRODUCTS) else "undefined-on-infinity"), tainted
    if _is_empty(view):
        return "empty-reduction", first
    if all(each.finite for each in event.outputs):
        return "poisoned-statistics", first
    name, size = _largest(view)
    known = event.site.meaning is not None or kind in (*ops.PRODUCTS, *_LINEAR, "sinh")
    # An op that nobody listed may hold an exp.
    known |= any(
        each.high > math.log(dtypes.limits(view.dtype).largest) for each in event.operands.values() if each.finite
    )
    only_inf = not any(each.nan for each in event.outputs)
    return (
        "overflow"
        if (known and only_inf) or size > dtypes.limits(view.dtype).largest ** 0.5 / 16
        else "undefined-result"
    ), name or first


def _singularity(view: Closeup) -> tuple[str, str | None] | None:
    for op in ("sqrt", "log", "log1p"):
        for name, values in view.inner(op, 0):
            if (values + (op == "log1p") < 0).any():
                return "outside-domain", name
            if (values + (op == "log1p") == 0).any() and (op != "sqrt" or view.backward):
                return "log-of-zero", name
    for name, values in view.inner("div", 1):
        if (values == 0).any():
            return "division-by-zero", name
    for (name, base), (_, exponent) in zip(view.inner("pow", 0), view.inner("pow", 1), strict=False):
        if (base < 0).any() and (exponent % 1 != 0).any():
            return "outside-domain", name
        if (base == 0).any() and (exponent < 1).any():
            return "division-by-zero", name
    for op in ("acos", "asin", "atanh"):
        for name, values in view.inner(op, 0):
            if (np.abs(values) >= 1).any():
                return "outside-domain", name
    return None


def _largest(view: Closeup) -> tuple[str | None, float]:
    sizes = {name: each.finite_magnitude for name, each in view.event.operands.items() if name in view.floats}
    constants = [abs(each) for each in view.operands.values() if isinstance(each, float) and math.isfinite(each)]
    return max(sizes, key=sizes.__getitem__, default=None), max([*sizes.values(), *constants], default=0.0)


def _is_empty(view: Closeup) -> bool:
    operands, first = view.operands, next(iter(view.floats.values()), None)
    if first is None:
        return False
    if view.event.site.kind in _SPREADS and view.result is not None:
        return first.size <= view.result.size
    if isinstance(operands.get("ignore_index"), int):
        labels = operands.get("target", operands.get("labels"))
        return isinstance(labels, np.ndarray) and bool((labels == operands["ignore_index"]).all())
    return first.size == 0
