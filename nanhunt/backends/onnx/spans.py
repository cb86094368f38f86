"""Chooses the consecutive sites that later runs may give to one session, from what the first run showed."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from nanhunt.backends.onnx.kernels import Kernels, keeps_apart
from nanhunt.backends.onnx.span import Span, Step
from nanhunt.graph.model import Graph, Site
from nanhunt.trace import Trace

LARGE = 1 << 13  # elements, from which a value is measured inside the session
MAX_SITES = 64  # setting up a session takes more than linear time
# A session of several nodes would drop the rounding between halves.
_TYPES = frozenset({"float32", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))})


class Spans:
    def __init__(self, graph: Graph, kernels: Kernels, first: Trace) -> None:
        self._graph, self._kernels = graph, kernels
        self._checkpoints = {each.step for each in first.checkpoints}
        self._large = {
            value: size
            for event in first.events
            for value, reading in zip(event.site.outputs, event.outputs, strict=True)
            if (size := math.prod(reading.shape)) >= LARGE
        }

    def starting_at(self, steps: Sequence[Step], step: int, probed: Collection[str]) -> Span | None:
        """`steps` may be those of an edited graph, in which a span holds only if the edit has left it alone."""
        span = self._by_first_site.get(steps[step][0])
        if span and span.steps == steps[step : step + len(span.steps)]:
            return None if probed and any(site.id in probed for site, _ in span.steps) else span
        return None

    @cached_property
    def _by_first_site(self) -> dict[Site, Span]:
        return {
            steps[0][0]: Span(steps, self._graph.dtypes, self._large, self._kernels)
            for steps in self._groups()
            if any(value in self._large for site, _ in steps for value in site.outputs)
        }

    def _groups(self) -> Iterator[list[Step]]:
        group: list[Step] = []
        for index, step in enumerate(self._graph.schedule[""][:-1]):
            may_join = self._may_join(step[0])
            if not may_join or index in self._checkpoints or len(group) == MAX_SITES:
                yield group
                group = []
            if may_join:
                group.append(step)
        yield group

    def _may_join(self, site: Site) -> bool:
        values = (*(value for _, value in site.refs), *site.outputs)
        if site.bodies or not all(self._graph.dtypes.get(value) in _TYPES for value in values):
            return False
        if site.op == "Transpose":  # that of a weight is done only once
            return values[0] in self._graph.producer
        # A ConstantOfShape takes its type from the graph that it is in.
        return site.op != "ConstantOfShape" and not keeps_apart(site.native.proto)
