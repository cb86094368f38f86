"""Walks back from a symptom along non-finite values, to where they were born."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from nanhunt.analysis.lab import Setup
from nanhunt.analysis.tensors import array_of, is_mask
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.expr import Call
from nanhunt.graph.model import LOSS
from nanhunt.trace import Event, Origin, Reading, Trace

Role = Literal["birth", "mixes", "constant", "tensor", "raised"]
_ABOUT_VALUES = re.compile(
    r"positive[- ]?definite|singular|probabilit|between 0 and 1|without overflow|converge|\bnan\b|\binf\b|finite"
    r"|invalid multinomial|ZeroDivision|std >= 0|p_in >= 0|0 <= p|non-negative|ill-conditioned|invertible",
    re.IGNORECASE,
)
_ABOUT_FORM = re.compile(r"shape|size|dimension|dtype|scalar type|device|in-?place|not implemented", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Suspect:
    """birth: made a non-finite value of finite ones, or NaN of an intended Inf. mixes: let a missing value into the
    computation. constant: let a non-finite constant into the result."""

    role: Role
    event: Event | None  # for a tensor, the first op that read it on the way to the symptom
    reading: Reading | None = None  # the tensor
    trail: tuple[Event, ...] = ()  # the later events on the way to the symptom

    @property
    def origin(self) -> Origin | None:
        return self.reading.origin if self.reading else None

    @property
    def key(self) -> str | Origin:
        """Names it across runs."""
        if self.origin:
            return self.origin
        assert self.event is not None
        return self.event.site.id

    @property
    def order(self) -> tuple[bool, int]:
        return self.origin is None, self.event.index if self.event else 0


class _Taint(IntEnum):
    """The worst that lies upstream of a non-finite value."""

    INTENDED = 0  # constants and masks alone
    MISSING = 1  # a tensor that the model tests for NaN
    FAULT = 2


def raised_over_a_value(trace: Trace) -> bool:
    if trace.raised is None:
        return False
    message = trace.raised.message
    return bool(
        _ABOUT_VALUES.search(message) or (not _ABOUT_FORM.search(message) and _behind_the_error(trace, nan=True))
    )


def is_birth(event: Event) -> bool:
    return any(not each.finite and not _explanations(event, each) for each in event.outputs)


def find_suspects(setup: Setup, trace: Trace) -> list[Suspect]:
    """In the order of execution, inputs and weights first."""
    if trace.raised and not trace.failures:
        behind = _behind_the_error(trace)
        found = _Walk(setup).from_(behind)
        if any(each.role != "constant" for each in found):
            return found
        event = trace.raised.event or (trace.events[-1] if trace.events else None)
        return [Suspect("raised", event)] if event else []
    first = trace.failures[0].kind if trace.failures else None
    return _Walk(setup).from_(each.reading for each in trace.failures if first != "gradient" or each.kind == first)


def _behind_the_error(trace: Trace, nan: bool = False) -> list[Reading]:
    """The non-finite values that the op, or the model's own check, was looking at: also through a test or a cast."""
    assert trace.raised is not None
    edge = [trace.raised.event] if trace.raised.event else trace.events[-1:]
    for _ in range(6):
        readings = [each for event in edge for each in event.operands.values()]
        if found := [each for each in readings if (each.nan if nan else not each.finite)]:
            return found
        edge = [each.producer for each in readings if each.producer and not each.dtype.startswith(("float", "bfloat"))]
    return []


def _explanations(event: Event, output: Reading) -> list[Reading]:
    """The non-finite operands that may have been passed on to this output."""
    kind, names = event.site.kind, list(event.operands)
    if event.direction == "forward" and kind in (*ops.OVERWRITES_SELF, *ops.READS_NO_VALUES, "typeas", "castlike"):
        names = names[:1] if kind in ("typeas", "castlike") else names[1:]
    operands = {name: event.operands[name] for name in names if not event.operands[name].finite}
    if output.nan or event.direction != "forward":
        return list(operands.values())
    if kind in ("exp", "log", "sqrt"):
        return [each for each in operands.values() if each.nan or (each.high == math.inf and output.high == math.inf)]
    if kind == "div":
        return [each for name, each in operands.items() if name == names[0]]
    if (
        kind in ops.KEEPS_SIGN
        and output.high == math.inf
        and not any(each.nan or each.high == math.inf for each in operands.values())
    ):
        return []
    return list(operands.values())


class _Walk:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.taint: dict[Reading, _Taint] = {}
        self.next_event: dict[Reading, tuple[Event | None, Reading | None]] = {}  # one step toward the symptom
        self.found: dict[Event | Reading, Suspect] = {}
        self.fallbacks: dict[Event | Reading, Suspect] = {}

    def from_(self, symptoms: Iterable[Reading]) -> list[Suspect]:
        starts = list(symptoms)
        self.next_event = dict.fromkeys(starts, (None, None))
        stack = starts[::-1]
        while stack:  # depth first and without recursion, since a long loop makes a long chain
            reading = stack[-1]
            sources = self._sources(reading)
            if fresh := [each for each in sources if each not in self.taint and each not in self.next_event]:
                self.next_event |= dict.fromkeys(fresh, (reading.producer, reading))
                stack += fresh
            elif waiting := [each for each in sources if each not in self.taint]:
                stack += waiting
            else:
                stack.pop()
                if reading not in self.taint:
                    self.taint[reading] = self._judge(reading, sources)
        return sorted((self.found or self.fallbacks).values(), key=lambda suspect: suspect.order)

    def _sources(self, reading: Reading) -> list[Reading]:
        event = reading.producer
        if event is None:
            return [each for each in reading.parts if not each.finite]
        passed_on = _explanations(event, reading)
        if event.forward and not any(each.nan or not reading.nan for each in passed_on):
            # It got worse here, so the values that forward saved may be the reason.
            saved = (*event.forward.operands.values(), *event.forward.outputs)
            return passed_on + [each for each in saved if not each.finite]
        return passed_on

    def _judge(self, reading: Reading, sources: list[Reading]) -> _Taint:
        event = reading.producer
        if event is None and reading.origin and not sources:
            return self._judge_origin(reading, reading.origin)
        taint = max((self.taint[each] for each in sources), default=_Taint.INTENDED)
        if event is None:
            # Finite gradients that overflow when they are added up for one parameter.
            summed = [] if sources else [each.producer for each in reading.parts if each.producer]
            return self._accuse("birth", summed[-1], reading) if summed else taint
        if taint is _Taint.FAULT:
            return taint
        if taint is _Taint.MISSING:
            return self._accuse("mixes", event, reading) if _mixes(event, sources) else taint
        makes_nan = reading.nan and not any(each.nan for each in sources)
        if not sources or makes_nan or (event.forward and all(each.finite for each in event.operands.values())):
            return self._accuse("birth", event, reading)
        if any(each.origin for each in sources):
            trail = self._trail(reading)
            # A mask is meant to be there. What is wrong is the op that picks it or sums over it, if the model has one.
            start = next((index for index, each in enumerate(trail) if _condenses(each)), None)
            user, trail = (event, trail) if start is None else (trail[start], trail[start + 1 :])
            self.fallbacks.setdefault(user, Suspect("constant", user, trail=trail))
        return taint

    def _judge_origin(self, reading: Reading, origin: Origin) -> _Taint:
        if origin.kind == "constant" or is_mask(array_of(self.setup, origin), origin, reading.dtype):
            return _Taint.INTENDED
        reader, *trail = self._trail(reading) or (None,)
        suspect = Suspect("tensor", reader, reading, tuple(trail))
        tested = origin in self._tested()
        (self.fallbacks if tested else self.found)[reading] = suspect
        return _Taint.MISSING if tested else _Taint.FAULT

    def _accuse(self, role: Role, event: Event, reading: Reading) -> _Taint:
        self.found.setdefault(event, Suspect(role, event, trail=self._trail(reading)))
        return _Taint.FAULT

    def _trail(self, reading: Reading | None) -> tuple[Event, ...]:
        events = []
        while reading:
            event, reading = self.next_event[reading]
            events += [event] if event else []
        return tuple(events)

    def _tested(self) -> set[Origin]:
        return {origin for event in self.setup.trace.events if _tests_for_nan(event) for origin in _origins(event)}


def _condenses(event: Event) -> bool:
    if event.site.id == LOSS or event.direction != "forward" or event.site.kind in ("select", "slice", "getitem"):
        return False
    masked = [math.prod(each.shape) for each in event.operands.values() if not each.finite and not each.nan]
    return bool(masked and event.outputs) and math.prod(event.outputs[0].shape) < max(masked)


def _tests_for_nan(event: Event) -> bool:
    if event.site.kind in ("eq", "ne", "equal"):
        return len(event.operands) == 2 and len(set(map(id, event.operands.values()))) == 1
    return event.site.kind in ops.TESTS_FOR_NAN


def _origins(event: Event) -> Iterator[Origin]:
    for reading in event.operands.values():
        while reading.producer and _only_moves(reading.producer) and reading.producer.operands:
            reading = next(iter(reading.producer.operands.values()))
        if reading.origin:
            yield reading.origin


def _only_moves(event: Event) -> bool:
    return isinstance(event.site.meaning, Call) and event.site.meaning.op in ("move", *ops.TRANSPARENT)


def _mixes(event: Event, missing: list[Reading]) -> bool:
    others = [
        each for each in event.operands.values() if each not in missing and each.dtype.startswith(("float", "bfloat"))
    ]
    return any(each.producer or (each.origin and each.origin.kind in ("parameter", "buffer")) for each in others)
