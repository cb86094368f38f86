"""The values at a guilty op, and at a few before it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis.lab import Setup
from nanhunt.batch.model import Array
from nanhunt.distance import as_comparable, as_real
from nanhunt.graph.evaluate import evaluate
from nanhunt.graph.expr import Call, Expr, Var, walk
from nanhunt.trace import Event, Moment, Probe, Snapshot

MAX_UPSTREAM = 12  # events
MAX_ELEMENTS = 1 << 23  # of a tensor that is copied only to tell the story
MAX_AT_FAULT = 1 << 20  # failing elements that are looked at; the first so many tell the cause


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
        failed = (each for each in results if not np.isfinite(as_comparable(each)).all())
        return next(failed, results[0] if results else None)

    @cached_property
    def bad(self) -> Array | None:
        if self.result is None or self.result.dtype.kind == "c":
            return None
        values = as_comparable(self.result)
        inherited = any(not each.finite for each in self.event.operands.values())
        if inherited and not self.backward:  # some of the infinities only pass through
            nans = np.isnan(values)
            return nans if nans.any() else values == math.inf if (values == math.inf).any() else np.isinf(values)
        return np.asarray(~np.isfinite(values))

    @property
    def dtype(self) -> str:
        readings = (*self.event.outputs, *self.event.operands.values())
        return next((each.dtype for each in readings if each.dtype in dtypes.FLOATS), "float32")

    def at_fault(self, values: Any) -> Array | None:
        """Its elements at the positions that failed, if the op is elementwise in it."""
        if self.bad is None:
            return None
        try:
            whole = np.broadcast_to(as_comparable(np.asarray(values)), self.bad.shape)
        except ValueError:
            return None
        return as_real(whole.flat[self._positions])

    @cached_property
    def _positions(self) -> Array:
        assert self.bad is not None
        flat = self.bad.ravel()
        if np.count_nonzero(flat) > MAX_AT_FAULT:
            flat = flat[: flat.argmax() + MAX_AT_FAULT]
        return np.flatnonzero(flat)

    def inner(self, op: str, position: int) -> Iterator[tuple[str | None, Array]]:
        """For each `op` inside the site's meaning: an operand's name, and its values where the site failed."""
        for part in walk(self.event.site.meaning) if self.event.site.meaning else ():
            if isinstance(part, Call) and part.op == op:
                names = [each.name for each in walk(part.args[position]) if isinstance(each, Var)]
                try:
                    values = evaluate(part.args[position], self._leaves(names))
                except (LookupError, TypeError, ValueError):
                    continue
                yield next(iter(names), None), values.ravel()

    def _leaves(self, names: list[str]) -> dict[Expr, Any]:
        """Whole, unless the op is elementwise in all of them."""
        whole: dict[Expr, Any] = {Var(name): self.operands[name] for name in names if self.operands[name] is not None}
        picked = {leaf: self.at_fault(each) for leaf, each in whole.items()}
        return whole if any(each is None for each in picked.values()) else picked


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
