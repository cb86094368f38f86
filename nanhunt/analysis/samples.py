"""The samples that fail through a fault: overwrite them with a sound one and it goes; restore one and it is back."""

from collections.abc import Iterator

import numpy as np

from nanhunt.analysis import tensors
from nanhunt.analysis.births import find_suspects, is_birth, raised_over_a_value
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.batch.model import Array
from nanhunt.graph.model import LOSS

MAX_RUNS = 40
_ONE_BY_ONE = 12  # up to so many rows, each is restored alone
_FILLERS = 4
_Key = tuple[frozenset[int], int]  # the rows that are overwritten, and the row that fills them


class _GaveUp(Exception):
    pass


def find_rows(fault: Fault) -> None:
    """Sets the fault's `rows` and `sound`, if some samples are sound."""
    size = fault.setup.batch.size or 0
    if size > 1 and fault.phase != "optimizer" and _depends_on_the_batch(fault):
        search = _Search(fault, size)
        try:
            rows = search.find()
        except _GaveUp:
            fault.setup.lab.note("Which samples fail: the search for them was cut short.")
            return
        if rows:
            fault.rows, fault.sound = sorted(rows), search.without(rows)


def _depends_on_the_batch(fault: Fault) -> bool:
    event = fault.suspect.event
    if fault.phase != "forward" or event is None or event.site.id == LOSS or fault.setup.trace.step:
        return True
    found = [reading for reading, _, _ in tensors.tensors_upstream(event)]
    # Sizes and numbers read from a tensor leave no link in the trace.
    return not found or any(each.origin and each.origin.kind == "input" for each in found)


class _Search:
    def __init__(self, fault: Fault, size: int) -> None:
        self.fault, self.size, self.everyone = fault, size, frozenset(range(size))
        self.known = {each.key for each in find_suspects(fault.setup, fault.setup.trace)}
        self.filler: int | None = None
        self.last_cured: tuple[_Key, Setup] | None = None  # with its run, which trials compare with
        self.verdicts: dict[_Key, bool] = {}

    def find(self) -> frozenset[int] | None:
        hints = list(dict.fromkeys(self._hints()))
        for rows, certain in hints:
            if rows and rows != self.everyone and self._cured(rows):
                return rows if certain else self._minimal(rows)
        if any(certain and rows == self.everyone for rows, certain in hints):
            return None
        # The op mixes the samples, so its values do not show them. Start from a batch of one sound sample.
        hinted = any(rows == self.everyone for rows, _ in hints) or self.fault.phase == "weights"
        for filler in dict.fromkeys(np.linspace(0, self.size - 1, 2 if hinted else _FILLERS, dtype=int).tolist()):
            self.filler = filler
            if self._cured(others := self.everyone - {filler}):
                return self._minimal(others)
        # Copies of one sample may fail in their own right, as when a spread becomes 0.
        self.filler = None
        singles = (frozenset({row}) for row in self.everyone if self.size <= _ONE_BY_ONE and not hinted)
        return next((rows for rows in singles if self._cured(rows)), None)

    def without(self, rows: frozenset[int]) -> Setup:
        key = self._key(rows)
        if self.last_cured and self.last_cured[0] == key:
            return self.last_cured[1]
        return self.fault.setup.but(batch=self.fault.setup.batch.overwrite(*key))

    def _key(self, rows: frozenset[int]) -> _Key:
        return rows, min(self.everyone - rows) if self.filler is None else self.filler

    def _minimal(self, rows: frozenset[int]) -> frozenset[int]:
        """Restores ever smaller groups, and keeps out whichever does not bring the fault back."""
        groups = [sorted(rows)]
        while groups:
            group = groups.pop()
            if rows != frozenset(group) and self._cured(rows - frozenset(group)):
                rows -= frozenset(group)
            elif len(group) > 1:
                half = len(group) // 2
                groups += [[row] for row in group] if len(group) <= 4 else [group[:half], group[half:]]
        return rows

    def _cured(self, rows: frozenset[int]) -> bool:
        key = self._key(rows)
        if key not in self.verdicts:
            if len(self.verdicts) >= MAX_RUNS or self.fault.setup.lab.out_of_time(
                "the failing samples were not sought"
            ):
                raise _GaveUp
            self.verdicts[key] = self._is_free(setup := self.without(rows))
            if self.verdicts[key]:
                self.last_cured = key, setup
        return self.verdicts[key]

    def _is_free(self, setup: Setup) -> bool:
        fault, trace = self.fault, setup.trace
        if trace.raised and not raised_over_a_value(trace):
            return False
        if fault.silent is not None and fault.site:
            return not any(event.site.id == fault.site.id and is_birth(event) for event in trace.events)
        ours = {each.key for each in (fault.suspect, *fault.peers)}
        for suspect in find_suspects(setup, trace):
            event = suspect.event
            if suspect.key in ours or (
                event and fault.site and event.site.pattern == fault.site.pattern and not suspect.origin
            ):
                return False
            # Smaller values may overflow just the same, a few ops later.
            moved = event and event.direction == "forward" and not any(each.nan for each in event.outputs)
            if (
                fault.cause == "overflow"
                and suspect.key not in self.known
                and moved
                and event
                and event.site.kind not in ("log", "div")
            ):
                return False
        return True

    def _hints(self) -> Iterator[tuple[frozenset[int], bool]]:
        """Sets of rows that the bad elements point to, and whether there can be no doubt about each of them."""
        fault = self.fault
        if (origin := fault.suspect.origin) and fault.suspect.reading:
            array = tensors.array_of(fault.setup, origin)
            bad = tensors.beyond(array, fault.suspect.reading.dtype)
            if fault.cause == "uninitialised-input":
                bad |= tensors.subnormal(array) | (np.abs(array.astype(np.float64)) > tensors.HUGE)
            if origin.kind == "input" and fault.setup.batch.is_per_sample(array):
                rows = _rows_along(bad, 0)
                yield rows, len(rows) > _ONE_BY_ONE or rows == self.everyone or fault.cause == "uninitialised-input"
            return
        if fault.view is None or fault.view.bad is None or fault.cause == "underflow":
            return
        bad = fault.view.bad
        for axis in (axis for axis, length in enumerate(bad.shape) if length == self.size):
            rows = _rows_along(bad, axis)
            yield rows, _ONE_BY_ONE < len(rows) < self.size
        if (
            bad.ndim and bad.shape[0] > self.size and bad.shape[0] % self.size == 0
        ):  # samples and tokens in one dimension
            for rows in (
                _rows_along(bad.reshape(self.size, -1), 0),
                _rows_along(bad.reshape(-1, self.size, bad[0].size), 1),
            ):
                yield rows, _ONE_BY_ONE < len(rows) < self.size


def _rows_along(bad: Array, axis: int) -> frozenset[int]:
    return frozenset(np.flatnonzero(np.moveaxis(bad, axis, 0).reshape(bad.shape[axis], -1).any(1)).tolist())
