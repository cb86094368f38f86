"""Blames and mends one fault after another, until the run is clean and the repair survives being saved."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from nanhunt.analysis.births import find_suspects
from nanhunt.analysis.blame import blame
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.outputs import WRONG
from nanhunt.analysis.samples import find_rows
from nanhunt.analysis.silent import drift, find_silent_fault
from nanhunt.graph.edits import EditError
from nanhunt.repair.data_fixes import input_trials, weight_trials
from nanhunt.repair.op_fixes import op_trials
from nanhunt.repair.option_fixes import loss_scale_trials, master_weights, optimizer_trials
from nanhunt.repair.trial import Trial
from nanhunt.repair.verify import NotVerified
from nanhunt.report import Repair

MAX_FAULTS = 12
MAX_SECOND_THOUGHTS = 5  # times that a fix is taken back because no repair follows from it
_FLAWED_PER_TIER = 2


@dataclass(frozen=True, eq=False)
class Step:
    fault: Fault
    chosen: Trial | None
    tried: list[Trial] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Plan:
    steps: list[Step]
    result: Setup | None = None  # the clean one, if every fault was mended
    repair: Repair | None = None
    unverified: str | None = None  # why there is no repair


class Search:
    def __init__(self, start: Setup, verify: Callable[[Setup], Repair]) -> None:
        self.start, self.lab, self.verify = start, start.lab, verify
        self.second_thoughts = MAX_SECOND_THOUGHTS

    def run(self) -> Plan:
        return self._solve(self.start, [])

    def _solve(self, setup: Setup, done: list[Step]) -> Plan:
        self.lab.enter("blaming")
        fault = self._next_fault(setup, done)
        if fault is None:
            return self._finish(done, setup) if done else Plan([], setup)
        same = (step for step in done if (step.fault.identity, step.fault.cause) == (fault.identity, fault.cause))
        if (earlier := next(same, None)) is None:
            find_rows(fault)
        tried: list[Trial] = []
        plans = []
        tiers = self._tiers(fault, earlier.chosen if earlier else None) if len(done) < MAX_FAULTS else iter(())
        for trial in self._passing(tiers, tried):
            plans.append(plan := self._solve(trial.after, [*done, Step(fault, trial, tried)]))
            if plan.repair:
                return plan
            self.second_thoughts -= 1
            if self.second_thoughts < 0 or not self._may_follow_from_the_fix(plan, setup):
                break
        stuck = Plan(
            [*done, Step(fault, None, tried)],
            unverified="It removes this fault, but the run still fails through another.",
        )
        return next((plan for plan in plans if plan.result), plans[0] if plans else stuck)

    def _may_follow_from_the_fix(self, plan: Plan, before: Setup) -> bool:
        if plan.result:
            return not self.start.backend.unverifiable
        return plan.steps[-1].fault.suspect.key not in {each.key for each in find_suspects(before, before.trace)}

    def _next_fault(self, setup: Setup, done: list[Step]) -> Fault | None:
        if not setup.trace.clean:
            return blame(setup)
        last = done[-1].chosen if done else None
        if last and last.rule.kind in ("exact", "precision") and not last.rule.extends and last.deviation is not None:
            return None  # its trial has just compared it with the wide run
        return find_silent_fault(setup)

    def _tiers(self, fault: Fault, earlier: Trial | None) -> Iterator[Iterable[Trial]]:
        if fault.phase == "input":
            yield input_trials(fault)
        elif fault.phase == "weights":
            yield weight_trials(fault)
        elif fault.phase == "optimizer":
            yield optimizer_trials(fault)
        else:
            if fault.cause == "gradient-overflow":
                yield loss_scale_trials(fault)
            yield from op_trials(fault, earlier)
            if fault.cause in ("gradient-overflow", "poisoned-statistics"):
                yield master_weights(fault)

    def _passing(self, tiers: Iterator[Iterable[Trial]], tried: list[Trial]) -> Iterator[Trial]:
        """Within a tier the flawless ones come as they are found, and then the least flawed."""
        for tier in tiers:
            flawed, trials = [], iter(tier)
            tried += tier if isinstance(tier, list) else ()
            while not self.lab.out_of_time("not every fix was tried") and (trial := next(trials, None)):
                tried += [] if trial in tried else [trial]
                if not trial.rejected and trial.flaws:
                    flawed.append(trial)
                elif not trial.rejected:
                    yield trial
            yield from sorted(flawed, key=lambda trial: len(trial.flaws))[:_FLAWED_PER_TIER]

    def _finish(self, steps: list[Step], result: Setup) -> Plan:
        steps = list(steps)
        for index in range(len(steps) - 1):
            if lighter := self._without(steps, index):
                steps[index], result = replace(steps[index], chosen=None), lighter
        self.lab.enter("verifying")
        try:
            return Plan(steps, result, self.verify(result))
        except NotVerified as error:
            return Plan(steps, result, unverified=str(error))

    def _without(self, steps: list[Step], index: int) -> Setup | None:
        """A later fix may cover an earlier fault too. Then the finding stays, and its edit goes."""
        left_out = steps[index].chosen
        if not left_out or left_out.rule.kind == "exact" or self.lab.out_of_time("some edits may be needless"):
            return None
        setup = self.start
        try:
            for trial in (step.chosen for step in steps if step.chosen and step.chosen is not left_out):
                setup = trial.change(setup)
            return setup if setup.trace.clean and (drift(setup) or 0.0) <= WRONG else None
        except (EditError, KeyError):  # a later fix builds on this one
            return None
