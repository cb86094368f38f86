"""A fault, as the analysis hands it to the repair."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nanhunt.analysis.births import Suspect
from nanhunt.analysis.closeup import Closeup
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.upstream import Link
from nanhunt.graph.model import Site
from nanhunt.report import Phase
from nanhunt.rules.rule import Scene


@dataclass(eq=False)
class Fault:
    setup: Setup
    phase: Phase
    cause: str
    suspect: Suspect
    peers: list[Suspect] = field(default_factory=list)  # the same fault in other layers or tensors
    view: Closeup | None = None
    offender: str | None = None
    links: list[Link] = field(default_factory=list)
    silent: float | None = None  # how far the finite output is from the wide one
    rows: list[int] | None = None
    sound: Setup | None = None  # with a sound sample in the place of each of `rows`

    @property
    def site(self) -> Site | None:
        """None for an input, a weight or the optimizer."""
        return self.suspect.event.site if self.suspect.event and self.phase in ("forward", "backward") else None

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for faults that are one finding."""
        if self.site is None:
            return self.cause, self.suspect.origin if self.phase == "input" else None
        uploaded = self.setup.backend.graph.by_id.get(self.site.anchor or "", self.site)
        return uploaded.pattern

    @cached_property
    def scene(self) -> Scene:
        assert self.view is not None and self.site is not None
        view = self.view
        direction = (view.backward or view.event).direction
        return Scene(
            self.setup.graph, self.site, direction, self.cause, view.dtype, view.operands, self.offender, view.bad
        )
