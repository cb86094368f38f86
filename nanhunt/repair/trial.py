"""One fix that is tried: its run, and whether the fault has gone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from nanhunt.analysis.births import Suspect, find_suspects, raised_over_a_value
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.lab import Setup
from nanhunt.graph.edits import Edit, EditError
from nanhunt.rules.rule import Rule
from nanhunt.trace import Trace


@dataclass(eq=False)
class Trial:
    fault: Fault
    rule: Rule
    change: Callable[[Setup], Setup]  # so that the fix can be applied again without the others
    edits: tuple[Edit, ...] = ()
    variant: object = None
    snippet: str = ""  # for a fix that is no edit of the graph's ops
    rejected: str | None = None
    flaws: list[str] = field(default_factory=list)  # it works, but another may work better
    deviation: float | None = None
    gradient_deviation: float | None = None
    measured: str = ""

    @cached_property
    def after(self) -> Setup:
        return self.change(self.fault.setup)

    @cached_property
    def remaining(self) -> list[Suspect]:
        return find_suspects(self.after, self.after.trace)

    def begin(self) -> bool:
        """Runs it. False, with the reason set, if it cannot be run or leaves the fault where it was."""
        lab = self.fault.setup.lab
        lab.trials += 1
        lab.enter("repairing", self.rule.title)
        try:
            trace = self.after.trace
        except EditError as error:
            self.rejected = f"It cannot be applied: {error}."
            return False
        if trace.raised and not raised_over_a_value(trace):
            self.rejected = f"The edited model raises: {trace.raised.message}"
        elif self.fault.phase != "optimizer":
            self.rejected = self._fault_left(trace)
        return self.rejected is None

    def _fault_left(self, trace: Trace) -> str | None:
        fault, before = self.fault, self.fault.setup.graph.by_id
        if fault.silent is not None:
            return "It leaves a NaN or Inf in the result." if not trace.clean else None
        # Once a forward value is sound, a singular slope at the same op is a fault of its own.
        got_to_backward = any(event.direction == "backward" for event in fault.setup.trace.events)
        for suspect in self.remaining:
            event = None if suspect.origin else suspect.event
            uncovered = event is not None and event.direction == "backward" and not got_to_backward
            if suspect.key == fault.suspect.key and not uncovered:
                return f"{event.site.label if event else 'It'} still fails."
            if event and event.site.anchor and event.site.id not in before:
                if not uncovered:
                    return f"The replacement itself fails, in {event.site.label}."
                self.flaws.append("a gradient is still not finite")
        return None
