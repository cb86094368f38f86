"""Blames and mends one fault after another, until the run is clean."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from nanhunt.analysis.births import find_suspects
from nanhunt.analysis.blame import blame
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.samples import find_rows
from nanhunt.graph.edits import EditError
from nanhunt.repair.data_fixes import input_trials, weight_trials
from nanhunt.repair.op_fixes import op_trials
from nanhunt.repair.option_fixes import loss_scale_trials, master_weights, optimizer_trials
from nanhunt.repair.silent import drift, find_silent_fault
from nanhunt.repair.trial import WRONG, Trial

MAX_FAULTS = 12
MAX_SECOND_THOUGHTS = 3  # times that a fix is taken back because no repair follows from it


@dataclass(eq=False)
class Step:
    fault: Fault
    chosen: Trial | None = None
    others: list[Trial] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    steps: list[Step]
    result: Setup | None  # the clean one, if every fault was mended


class Search:
    def __init__(self, start: Setup) -> None:
        self.start, self.lab = start, start.lab
        self.second_thoughts = MAX_SECOND_THOUGHTS

    def run(self) -> Plan:
        plan = self._solve(self.start, [])
        return self._without_needless(plan) if plan.result and len(plan.steps) > 1 else plan

    def _solve(self, setup: Setup, done: list[Step]) -> Plan:
        self.lab.enter("blaming")
        fault, widened = self._next_fault(setup, done)
        if fault is None:
            return Plan(done, setup)
        earlier = next(
            (step for step in done if step.fault.identity == fault.identity and step.fault.cause == fault.cause), None
        )
        if earlier is None:
            find_rows(fault)
        tried: list[Trial] = []
        first = None
        for trial in (
            self._passing(self._tiers(fault, earlier and earlier.chosen, widened), tried)
            if len(done) < MAX_FAULTS
            else ()
        ):
            plan = self._solve(trial.after, [*done, Step(fault, trial, tried)])
            if plan.result:
                return plan
            first = first or plan
            independent = plan.steps[-1].fault.suspect.key in {each.key for each in find_suspects(setup, setup.trace)}
            if independent or (self.second_thoughts <= 0):
                break
            self.second_thoughts -= 1
        return first or Plan([*done, Step(fault, None, tried)], None)

    def _next_fault(self, setup: Setup, done: list[Step]) -> tuple[Fault | None, Trial | None]:
        if not setup.trace.clean:
            return blame(setup), None
        last = done[-1].chosen if done else None
        if last and last.rule.kind in ("exact", "precision") and not last.rule.extends and last.deviation is not None:
            return None, None  # its trial has just compared it with the wide run
        return find_silent_fault(setup) or (None, None)

    def _tiers(self, fault: Fault, earlier: Trial | None, widened: Trial | None) -> Iterator[Iterable[Trial]]:
        if fault.phase == "input":
            yield input_trials(fault)
        elif fault.phase == "weights":
            yield weight_trials(fault)
        elif fault.phase == "optimizer":
            yield optimizer_trials(fault)
        else:
            if fault.cause == "gradient-overflow":
                yield loss_scale_trials(fault)
            yield from op_trials(fault, earlier, widened)
            if fault.cause in ("gradient-overflow", "poisoned-statistics"):
                yield master_weights(fault)

    def _passing(self, tiers: Iterator[Iterable[Trial]], tried: list[Trial]) -> Iterator[Trial]:
        """Within a tier the flawless ones come as they are found, and then the least flawed."""
        for tier in tiers:
            flawed = []
            trials = iter(tier)
            tried += tier if isinstance(tier, list) else ()
            while not self.lab.out_of_time("not every fix was tried") and (trial := next(trials, None)):
                tried += [] if trial in tried else [trial]
                if not trial.rejected and trial.flaws:
                    flawed.append(trial)
                elif not trial.rejected:
                    yield trial
            yield from islice(sorted(flawed, key=lambda trial: len(trial.flaws)), 2)

    def _without_needless(self, plan: Plan) -> Plan:
        """A later fix may cover an earlier fault too. The finding stays, and its edit goes."""
        for step in plan.steps[:-1]:
            if (
                self.lab.out_of_time("some edits of the repair may be needless")
                or not step.chosen
                or step.chosen.rule.kind == "exact"
            ):
                continue
            setup = self.start
            try:
                for other in plan.steps:
                    setup = other.chosen.change(setup) if other is not step and other.chosen else setup
                trace = setup.trace
            except (EditError, KeyError):  # a later fix builds on this one
                continue
            if trace.clean and (drift(setup) or 0.0) <= WRONG:
                step.others.remove(step.chosen)
                step.chosen, plan.result = None, setup
        return plan
