"""The values at a guilty op, and what they say about why it failed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis.births import Suspect
from nanhunt.analysis.lab import Setup
from nanhunt.batch.model import Array
from nanhunt.distance import as_real
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.evaluate import evaluate
from nanhunt.graph.expr import Call, Expr, Var, walk
from nanhunt.trace import Event, Moment, Probe, Snapshot

MAX_UPSTREAM = 12  # events
MAX_ELEMENTS = 1 << 23  # of a tensor that is copied only to tell the story
_LINEAR = frozenset(
    {"mul", "add", "sub", "sum", "mean", "to", "typeas", "expand", "embedding", "layernorm", "batchnorm", "mseloss"}
)
_SPREADS = frozenset({"std", "var", "stdmean", "varmean", "cov"})


@dataclass(frozen=True)
class Closeup:
    event: Event  # the forward one, also for a fault in backward
    kept: dict[Moment, Snapshot]
    backward: Event | None

    @property
    def operands(self) -> dict[str, Any]:
        snapshot = self.kept.get(self.event.moment)
        return snapshot.operands if snapshot else {}

    @cached_property
    def floats(self) -> dict[str, Array]:
        return {name: each for name, each in self.operands.items() if is_floats(each)}

    @cached_property
    def result(self) -> Array | None:
        """The output that is not finite; going backward, the gradient."""
        snapshot = self.kept.get((self.backward or self.event).moment)
        results = [each for each in snapshot.outputs if is_floats(each)] if snapshot else []
        return next((each for each in results if not np.isfinite(as_real(each)).all()), results[0] if results else None)

    @cached_property
    def bad(self) -> Array | None:
        if self.result is None or self.result.dtype.kind == "c":
            return None
        values = as_real(self.result)
        nans = np.isnan(values)
        inherited = any(not each.finite for each in self.event.operands.values())
        if inherited and not self.backward:  # some of the infinities only pass through
            return nans if nans.any() else values == math.inf if (values == math.inf).any() else np.isinf(values)
        return np.asarray(~np.isfinite(values))

    @property
    def dtype(self) -> str:
        readings = (*self.event.outputs, *self.event.operands.values())
        return next((each.dtype for each in readings if each.dtype in dtypes.FLOATS), "float32")

    def at_fault(self, values: Any) -> Array | None:
        """Its elements at the positions that failed, if the op is elementwise in it."""
        try:
            return None if self.bad is None else np.broadcast_to(as_real(np.asarray(values)), self.bad.shape)[self.bad]
        except ValueError:
            return None

    def inner(self, op: str, position: int) -> Iterator[tuple[str | None, Array]]:
        """For each `op` inside the site's meaning: an operand's name, and its values where the site failed."""
        leaves: dict[Expr, Any] = {Var(name): each for name, each in self.operands.items() if each is not None}
        for part in walk(self.event.site.meaning) if self.event.site.meaning else ():
            if isinstance(part, Call) and part.op == op:
                argument = part.args[position]
                try:
                    values = evaluate(argument, leaves)
                except (LookupError, TypeError, ValueError):
                    continue
                picked = self.at_fault(values)
                name = next((each.name for each in walk(argument) if isinstance(each, Var)), None)
                yield name, values.ravel() if picked is None else picked


def is_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.name in dtypes.FLOATS or value.dtype.kind == "c")


def look_closer(setup: Setup, event: Event) -> Closeup:
    forward = event.forward or event
    earlier = [forward]
    for each in earlier:
        producers = [reading.producer for reading in each.operands.values() if reading.dtype in dtypes.FLOATS]
        earlier += [one for one in producers if one and one not in earlier and _is_small(one)][
            : MAX_UPSTREAM - len(earlier)
        ]
    trace = setup.run(Probe(keep=frozenset(each.moment for each in (event, *earlier)), step=setup.trace.step))
    return Closeup(forward, trace.kept, event if event.forward else None)


def _is_small(event: Event) -> bool:
    readings = (*event.operands.values(), *event.outputs)
    return all(math.prod(each.shape) <= MAX_ELEMENTS for each in readings)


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
