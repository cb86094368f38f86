"""Finds a small set of sites to compute in a wider type.

The wide shadow run shows which values do not fit. Those sites are widened together, the region grows until the result
is right, and then whatever it can do without is dropped.
"""

from collections import defaultdict
from collections.abc import Iterator, Set

from nanhunt import dtypes
from nanhunt.analysis.fault import Fault
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Widen
from nanhunt.graph.model import LOSS, Graph, Site
from nanhunt.repair.judging import try_candidate
from nanhunt.repair.trial import Trial
from nanhunt.rules.catalogue import RULES, TOO_LARGE
from nanhunt.rules.rule import Candidate
from nanhunt.trace import Trace

GOAL = 0.01  # relative L2 from the wide run
_RINGS = (0, 1, 2, 4, 8, 10_000)
_HEADROOM = 8
_PRUNING_OPS = 6000  # sites times trials
_MIN_PRUNING, _MAX_PRUNING = 10, 60
_CUT_SHORT = "the set of nodes to widen may be larger than it need be"
Region = frozenset[str]


def widen(fault: Fault) -> Iterator[Trial]:
    """The best trial, which may have been rejected. Then larger regions, in case a runtime refuses that one."""
    assert fault.view is not None
    if shadow := fault.setup.shadow(fault.view.dtype):
        search = _Search(fault, fault.view.dtype, shadow)
        yield (best := search.run())
        if not best.rejected and isinstance(edit := best.edits[0], Widen):
            yield from map(search.try_region, dict.fromkeys(search.grown(edit.sites, steps) for steps in (1, 3, 6)))


class _Search:
    def __init__(self, fault: Fault, narrow: str, shadow: Trace) -> None:
        self.fault, self.narrow, self.shadow = fault, narrow, shadow
        self.graph, self.lab = fault.setup.graph, fault.setup.lab
        self.largest = 0.98 * dtypes.limits(narrow).largest
        self.ran = {event.site.id for event in shadow.events if event.direction == "forward"}
        self.ran -= {site.id for site in self.graph.sites if _writes_statistics(self.graph, site)}
        self.hot = self._with_headroom(self._handling(self.largest))
        if fault.cause not in TOO_LARGE:
            self.hot |= self._too_small(_HEADROOM * dtypes.limits(narrow).smallest)
        events = [fault.suspect.event, *(peer.event for peer in fault.peers)]
        events += [link.event for link in fault.links if fault.cause != "overflow"]
        self.seeds = {event.site.id for event in events if event}

    def run(self) -> Trial:
        if reason := self._hopeless():
            return Trial(self.fault, RULES["widen"], lambda setup: setup, rejected=reason)
        trials: dict[Region, Trial] = {}
        for region in dict.fromkeys(self.grown(self.hot | self.seeds, steps) for steps in _RINGS):
            trials[region] = self.try_region(region)
            if (
                self._is_good(trials[region])
                or _has_levelled(list(trials.values()))
                or self.lab.out_of_time(_CUT_SHORT)
            ):
                break
        passed = {region: trial for region, trial in trials.items() if not trial.rejected}
        if not passed:
            return next(iter(trials.values()))
        best = min(passed.values(), key=lambda trial: (len(trial.flaws), _error(trial)))
        allowed = max(GOAL, 1.5 * _error(best))
        region = next(
            each for each, trial in passed.items() if _error(trial) <= allowed and len(trial.flaws) == len(best.flaws)
        )
        return self._pruned(region, passed[region])

    def _with_headroom(self, hot: set[str]) -> set[str]:
        """Casting back a value that only just fits would leave the next batch to overflow."""
        warm = self._handling(self.largest / _HEADROOM)
        edge = [self.graph.by_id[each] for each in hot - {LOSS}]
        for site in edge:
            fresh = [each for each in self.graph.after(site) if each.id in warm and each.id not in hot]
            edge += [each for each in fresh if each.kind not in ops.PRODUCTS]
            hot |= {each.id for each in fresh if each.kind not in ops.PRODUCTS}
        return hot

    def _handling(self, size: float) -> set[str]:
        """The sites that take or give a larger value, forward or backward."""
        return self.ran & {
            event.site.id
            for event in self.shadow.events
            if any(each.finite_magnitude > size for each in (*event.operands.values(), *event.outputs))
        }

    def _too_small(self, size: float) -> set[str]:
        """The sites on the way to the fault that take or give a positive value which would underflow."""
        assert self.fault.site is not None
        near = {site.id for site in self.graph.around([self.fault.site], up=_RINGS[-2], down=_RINGS[2])}
        events = (event for event in self.shadow.events if event.site.id in near and event.direction == "forward")
        small = (
            event for event in events if any(0 < each.low < size for each in (*event.operands.values(), *event.outputs))
        )
        return self.ran & {event.site.id for event in small}

    def _hopeless(self) -> str | None:
        fault, wide = self.fault, dtypes.WIDER[self.narrow]
        event = fault.suspect.event
        assert event is not None
        if self.shadow.raised and self.shadow.raised.event and self.shadow.raised.event.site.id == event.site.id:
            return f"It raises in {wide} too."
        same = [each for each in self.shadow.events if each.moment == event.moment]
        # An infinity that was already in the operands, such as a mask's, shows in the wide run too.
        inherited = any(not each.finite for each in event.operands.values()) and not any(
            each.nan for each in event.outputs
        )
        if not inherited and not all(each.finite for each in same):
            return f"The op fails in {wide} too, so the type is not the cause."
        return None

    def _is_good(self, trial: Trial) -> bool:
        close = not trial.rejected and not trial.flaws and _error(trial) <= GOAL
        return close and (trial.after.trace.clean or not self.shadow.clean)

    def grown(self, core: Set[str], steps: int) -> Region:
        start = [self.graph.by_id[each] for each in core if each in self.graph.by_id]
        near = self.graph.sites if steps == _RINGS[-1] else self.graph.around(start, up=steps, down=steps)
        return frozenset(({site.id for site in near} | core) & self.ran)

    def try_region(self, region: Region) -> Trial:
        setup = self.fault.setup
        autocast = setup.options.precision in dtypes.OF_AUTOCAST
        wide = dtypes.WIDER[self.narrow]
        if autocast and any(self.graph.by_id[each].kind in ops.PRODUCTS for each in region - {LOSS}):
            wide = "float64"  # autocast would lower a float32 product again
        outputs = frozenset(
            value
            for event in self.shadow.events
            if event.site.id in region
            and event.direction == "forward"
            and setup.backend.may_widen_outputs
            and self.narrow in dtypes.HALVES
            for value, reading in zip(event.site.outputs, event.outputs, strict=False)
            if reading.finite_magnitude > self.largest
        )
        return try_candidate(self.fault, Candidate(RULES["widen"], (Widen(region, wide, outputs, autocast),)))

    def _pruned(self, region: Region, best: Trial) -> Trial:
        budget = min(max(_PRUNING_OPS // len(self.ran or [0]), _MIN_PRUNING), _MAX_PRUNING)
        allowed, clean = max(GOAL, 1.2 * _error(best)), best.after.trace.clean
        for part in self._parts(region):
            smaller = region - part
            if smaller == region or not smaller:
                continue
            budget -= 1
            if budget < 0 or self.lab.out_of_time(_CUT_SHORT):
                break
            trial = self.try_region(smaller)
            as_close = not trial.rejected and _error(trial) <= allowed and len(trial.flaws) <= len(best.flaws)
            if as_close and trial.after.trace.clean == clean:
                region, best = smaller, trial
        return best

    def _parts(self, region: Region) -> Iterator[Region]:
        """What to try dropping: islands first, then the ops that growth added. Like ones go together."""
        islands: dict[frozenset[object], list[Region]] = defaultdict(list)
        for island in _islands(self.graph, region - {LOSS}):
            islands[frozenset(self.graph.by_id[each].pattern for each in island)].append(island)
        for alike in sorted(islands.values(), key=lambda each: -sum(map(len, each))):
            yield frozenset().union(*alike)
        added: dict[object, set[str]] = defaultdict(set)
        for site in reversed(self.graph.sites):
            if site.id in region and site.id not in self.hot:
                added[site.pattern].add(site.id)
        products_first = sorted(added.values(), key=lambda ids: self.graph.by_id[min(ids)].kind not in ops.PRODUCTS)
        yield from map(frozenset, products_first)
        yield from (island for alike in islands.values() if len(alike) > 1 for island in alike)
        yield from (frozenset({each}) for ids in products_first if len(ids) > 1 for each in sorted(ids))


def _error(trial: Trial) -> float:
    return trial.deviation or 0.0


def _has_levelled(trials: list[Trial]) -> bool:
    """Then what is left is ordinary rounding, which only widening everything would remove."""
    last = trials[-3:]
    return len(last) == 3 and not any(each.rejected for each in last) and _error(last[2]) > 0.7 * _error(last[0])


def _islands(graph: Graph, region: Region) -> Iterator[Region]:
    left = set(region)
    for first in (site for site in graph.sites if site.id in left):
        island = [first]
        left.remove(first.id)
        for site in island:
            for other in (*graph.before(site), *graph.after(site)):
                if other.id in left:
                    left.remove(other.id)
                    island.append(other)
        yield frozenset(site.id for site in island)


def _writes_statistics(graph: Graph, site: Site) -> bool:
    """Widened, BatchNorm would update a copy of its running statistics."""
    return site.kind in ops.BATCH_NORMS and "training" in site.operands and graph.literal(site, "training") is not False
