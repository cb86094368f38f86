"""The live values at a few points of a run, from which a later run on the same batch can go on."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from nanhunt.backends.onnx.values import Held, Values
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.model import Graph
from nanhunt.trace import Event

STRETCHES = 32  # each gets one checkpoint, where least is live: in most models, between two layers
MIN_BUDGET = 32 << 20  # bytes for all of them, or as much as the run itself has held at once


@dataclass(frozen=True, eq=False)
class Checkpoint:
    graph: Graph
    step: int  # the next to run, in the schedule of the outermost scope
    values: dict[str, Held]
    events: list[Event]
    size: int


def still_valid(checkpoints: Sequence[Checkpoint], graph: Graph, probed: Collection[str]) -> list[Checkpoint]:
    """Those up to which a run of `graph` would only repeat itself, and meet none of the `probed` sites."""
    if not checkpoints or not _same_tensors(earlier := checkpoints[-1].graph, graph):
        return []
    pairs = enumerate(zip(earlier.sites, graph.sites, strict=False))
    changed = next((index for index, (old, new) in pairs if old is not new or new.id in probed), len(graph.sites))
    # An edit that reads an earlier value keeps it alive for longer, which shows in what each step frees.
    steps = enumerate(zip(earlier.schedule[""], graph.schedule[""], strict=False))
    alike = next((index for index, (old, new) in steps if old != new), len(graph.sites))
    return [
        each
        for each in checkpoints
        if each.step <= alike and earlier.position[earlier.schedule[""][each.step][0].id] <= changed
    ]


def _same_tensors(one: Graph, other: Graph) -> bool:
    return all(one.tensors.get(name) is other.tensors.get(name) for name in {*one.tensors, *other.tensors})


class Keeper:
    """Is told of each step of a run, and chooses the checkpoints."""

    def __init__(self, graph: Graph, inherited: Sequence[Checkpoint]) -> None:
        self._graph = graph
        sites = [site for site, _ in graph.schedule[""]]
        self._length = len(sites) // STRETCHES + 1
        self._tail = next((step for step in range(len(sites), 0, -1) if sites[step - 1].kind in ops.PRODUCTS), 0)
        self._kept = {self._stretch(each.step): replace(each, graph=graph) for each in inherited}
        self._live = inherited[-1].size if inherited else 0
        self._budget = MIN_BUDGET

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return tuple(sorted(self._kept.values(), key=lambda each: each.step))

    def count(self, made: Iterable[Held], freed: Iterable[Held]) -> None:
        for each in made:
            self._live += each.size
        self._budget = max(self._budget, self._live)
        for each in freed:
            self._live -= each.size

    def after_step(self, step: int, values: Values, events: list[Event]) -> None:
        stretch = self._stretch(step + 1)
        if self._live < (self._kept[stretch].size if stretch in self._kept else self._budget / 2):
            self._kept[stretch] = Checkpoint(self._graph, step + 1, dict(values), list(events), self._live)
            while sum(each.size for each in self._kept.values()) > self._budget:
                del self._kept[max(self._kept, key=lambda key: self._kept[key].size)]

    def _stretch(self, step: int) -> int:
        """The point after the last product is one by itself. What follows, such as a loss, is where most edits go."""
        return -1 if step == self._tail else step // self._length
