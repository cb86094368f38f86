"""What every model format offers to the analysis."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from nanhunt.batch.model import Array, Batch, Signature
from nanhunt.graph.edits import Widen
from nanhunt.graph.model import Graph
from nanhunt.options import Options
from nanhunt.report import StepRecord
from nanhunt.trace import Probe, Trace


class Backend(ABC):
    """One opened model. It runs and saves its own graph, or any graph that edits have made of it."""

    format: str
    graph: Graph
    signature: Signature
    options: Options  # as resolved for this model
    device: str
    versions: dict[str, str]
    weight_bytes: int
    not_checked: Sequence[str] = ()
    decisions: Sequence[str] = ()
    may_widen_outputs = True
    weight_editing: str  # a snippet in which {change}, indented once, alters the array `value` for each of {names}

    # Only a recording of a step has these.
    recorded_batch: Batch | None = None
    recorded_failure: str | None = None  # what went wrong then; a clean run is now "not reproduced"
    recorded_history: Sequence[StepRecord] = ()  # the steps before the recorded one
    unverifiable: str | None = None  # why a trial on it proves nothing

    @abstractmethod
    def run(self, graph: Graph, batch: Batch, options: Options, probe: Probe) -> Trace:
        """Leaves the model as it was. What an op raises is part of the trace; EditError means a bad edit."""

    @abstractmethod
    def tensor(self, name: str) -> Array:
        """A weight or buffer as saved."""

    @abstractmethod
    def save(self, graph: Graph, folder: Path) -> list[Path]:
        """Write the model as `model.fixed.*`. It comes first in the list, then the files that belong beside it."""

    @abstractmethod
    def reopen(self, path: Path) -> "Backend":
        """Load what `save` wrote, the way a user would. Raises BadInput or EditError if it does not load."""

    def close(self) -> None:  # noqa: B027 - most formats hold nothing
        """Hand back memory that would outlive the diagnosis."""

    def handover(self, graph: Graph, widening: Widen) -> dict[str, str]:
        """How to keep these sites wide in the tools that go with this format, by the tool's name."""
        return {}
