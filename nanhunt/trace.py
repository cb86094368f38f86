"""What one run of a model showed: two numbers for every value, and who computed it from what."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from nanhunt.batch.model import Array
from nanhunt.graph.model import Site
from nanhunt.report import Direction, StepRecord

TARGET = "<target>"  # the name under which the batch's target is an origin


class Origin(NamedTuple):
    """Where a value that no op computed comes from."""

    kind: Literal["input", "parameter", "buffer", "constant"]
    name: str = ""


@dataclass(slots=True, eq=False)
class Reading:
    """The extremes of one tensor. Both are NaN if it holds a NaN, and both 0 if it is empty or not floating."""

    dtype: str
    shape: tuple[int, ...]
    low: float = 0.0
    high: float = 0.0
    producer: Event | None = None
    parts: tuple[Reading, ...] = ()  # for memory that was written piece by piece, what was written
    origin: Origin | None = None
    tiny: int = 0  # nonzero elements below `Probe.count_below`

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def nan(self) -> bool:
        return math.isnan(self.high)

    @property
    def magnitude(self) -> float:
        return max(self.high, -self.low)

    @property
    def finite_magnitude(self) -> float:
        """A lower bound on the largest finite element."""
        return max((abs(bound) for bound in (self.low, self.high) if math.isfinite(bound)), default=0.0)


class Moment(NamedTuple):
    """Names one event across runs."""

    site: str
    turn: int
    direction: Direction


@dataclass(slots=True, eq=False)
class Event:
    """One execution of a site. Going backward, the operands and outputs are gradients."""

    index: int
    site: Site
    turn: int
    direction: Direction
    operands: dict[str, Reading]
    outputs: list[Reading] = field(default_factory=list)
    forward: Event | None = None  # the event that a backward one differentiates

    @property
    def moment(self) -> Moment:
        return Moment(self.site.id, self.turn, self.direction)

    @property
    def finite(self) -> bool:
        return all(output.finite for output in self.outputs)


@dataclass(frozen=True)
class Snapshot:
    """The values themselves, of an event that a probe asked for."""

    operands: dict[str, Any]  # arrays, and whatever else the op was given
    outputs: list[Array]


class Result(NamedTuple):
    """A value on which the verdict depends."""

    kind: Literal["output", "loss", "gradient", "weight", "buffer"]
    name: str
    reading: Reading


@dataclass(frozen=True)
class Raised:
    message: str
    event: Event | None  # the op that raised; None if the model's own code did
    direction: Direction = "forward"


@dataclass(frozen=True)
class Mismatch:
    """The first op at which a second way of running parts from the first."""

    site: Site
    direction: Direction
    error: float  # relative L2; inf if only one of them is finite
    second: str  # the second way, in words
    detail: str = ""


@dataclass(frozen=True)
class Probe:
    """What a run does besides tracing."""

    keep: frozenset[Moment] = frozenset()  # take snapshots of these; the run may end after the last
    step: int | None = None  # end with this optimizer step, and take the snapshots in it
    heal: frozenset[tuple[str, Direction]] = frozenset()  # make the results of these sites finite
    widen: str | None = None  # a shadow run: compute in the next wider type whatever has this type, or a narrower one
    count_below: float | None = None
    compare: bool = False  # also run the second way that the options name
    plain: bool = False  # trace nothing, and leave the saved model to its own runtime, if that computes the same
    resume: tuple[Any, ...] = ()  # the checkpoints of a run on this batch with these options, maybe of another graph


@dataclass(eq=False)
class Trace:
    """The last step that ran. A run ends with the first pass that gives a non-finite result."""

    events: list[Event]
    results: list[Result]
    # Functions, so that values stay on the device unless they are asked for.
    read_outputs: Callable[[], list[Array]] = list
    read_gradients: Callable[[], Mapping[str, Array]] = dict  # an evenly spaced sample of each large one
    raised: Raised | None = None
    step: int = 0
    history: list[StepRecord] = field(default_factory=list)
    final_loss: float | None = None  # after the last update
    kept: dict[Moment, Snapshot] = field(default_factory=dict)
    mismatch: Mismatch | None = None
    not_checked: list[str] = field(default_factory=list)
    checkpoints: tuple[Any, ...] = ()  # the backend's own, if it can resume a run

    @cached_property
    def outputs(self) -> list[Array]:
        """Of the first step, like `gradients`."""
        return self.read_outputs()

    @cached_property
    def gradients(self) -> Mapping[str, Array]:
        return self.read_gradients()

    @cached_property
    def failures(self) -> list[Result]:
        return [result for result in self.results if not result.reading.finite]

    @property
    def clean(self) -> bool:
        return not self.failures and self.raised is None
