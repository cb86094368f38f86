"""`report.json` as typed models. Every other rendering is made from these."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PlainSerializer, WithJsonSchema


def _strict(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


# JSON has no NaN or Inf, so they are written as strings; pydantic reads those back as floats.
Number = Annotated[
    float,
    PlainSerializer(_strict, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}),
]
Verdict = Literal["failing", "healthy", "not_reproduced"]
Phase = Literal["input", "weights", "forward", "backward", "optimizer"]
Direction = Literal["forward", "backward", "update"]
FixKind = Literal["exact", "precision", "guard", "data", "config"]


class Source(BaseModel):
    """The user's own line."""

    file: str
    line: int
    code: str | None = Field(None, description="Null where the model holds no text, as in a trace.")
    context: list[str] = Field([], description="The lines around it, with their indentation.")
    context_start: int | None = Field(None, description="The number of the first line of `context`.")


class Place(BaseModel):
    """Where in the model something happens."""

    op: str | None = Field(None, description="The forward op as the graph names it; null for a tensor or an option.")
    module: str | None = Field(None, description="Dotted, as named_modules() gives it.")
    name: str | None = Field(None, description="The graph node, or the tensor.")
    source: Source | None = None


class Values(BaseModel):
    """One operand or result of the guilty op."""

    name: str
    dtype: str
    shape: list[int]
    min: Number | None = Field(None, description="Over the finite elements, like `max`.")
    max: Number | None = None
    nan: int = Field(0, description="How many elements are NaN.")
    inf: int = 0
    at_fault: list[Number] = Field([], description="A few of its elements, at positions where the op failed.")


class Hop(Place):
    """One step on the way from the cause to the symptom."""

    role: Literal["cause", "birth", "carrier", "symptom"]
    direction: Direction = "forward"
    note: str = Field("", description="What happened here, such as 'gave 0'.")
    skipped: int = Field(0, description="Ops left out between the hop before and this one.")


class Histogram(BaseModel):
    """The finite elements of the guilty operand, against the range in which the op is safe."""

    operand: str
    edges: list[Number] = Field(description="One more than `counts`, rising; not always evenly spaced.")
    counts: list[int]
    safe_min: Number | None = None
    safe_max: Number | None = None


class Evidence(BaseModel):
    operands: list[Values] = []
    result: Values | None = None
    path: list[Hop] = []
    histogram: Histogram | None = None
    step: int | None = Field(None, description="The optimizer step that failed, from 0, if there were several.")
    turn: int | None = Field(None, description="The turn of the loop that failed, from 0, if the op ran many times.")
    also_at: list[str] = Field([], description="Other modules or nodes with the same fault.")
    notes: list[str] = []


class Handover(BaseModel):
    """The nodes to keep wide, in the forms that other tools take."""

    dtype: str
    nodes: list[str]
    modules: list[str] = []
    snippets: dict[str, str] = Field({}, description="Text to paste, by the name of the tool.")


class Fix(BaseModel):
    rule: str
    title: str
    kind: FixKind
    snippet: str = Field(description="The code to paste.")
    before: str | None = Field(None, description="The code that the snippet replaces.")
    diff: str | None = Field(None, description="A unified diff of the user's source. The graph edit was run, not this.")
    verified: bool = Field(
        description="It is part of a repair that was saved, reloaded and ran clean, or ran so alone."
    )
    deviation: Number | None = Field(None, description="How far sound outputs moved, as relative L2.")
    gradient_deviation: Number | None = None
    measured: str = Field("", description="What the trial compared, in a sentence.")
    keep_wide: Handover | None = None


class Trial(BaseModel):
    """A candidate that was run and turned down."""

    rule: str
    title: str
    kind: FixKind
    reason: str


class Culprit(Place):
    rank: int
    phase: Phase
    cause: str = Field(description="A stable code; `nanhunt explain CODE` describes it.")
    headline: str = Field("", description="The cause in a few words, such as 'sqrt received 0'.")
    explanation: str
    evidence: Evidence = Evidence()
    rows: list[int] | None = Field(None, description="The samples that fail through it; null if none is sound.")
    sample_ids: list[str] | None = Field(None, description="The user's own ids of `rows`, from a capture.")
    fixes: list[Fix] = []
    failed_trials: list[Trial] = []


class Repair(BaseModel):
    """All chosen fixes together. File names are relative to the report's folder."""

    model: str | None = None
    batch: str | None = None
    options: dict[str, str | float] | None = None
    extra_files: list[str] = Field([], description="Files that belong beside the model, such as external data.")


class Notice(Place):
    """A risk, or a non-finite value that does no harm."""

    code: str
    message: str
    count: int = Field(1, description="How many ops it stands for.")


class Series(BaseModel):
    """The largest magnitude that each op gave. Long graphs are thinned, keeping each stretch's worst op."""

    direction: Literal["forward", "backward"]
    repaired: bool = False
    positions: list[int] = Field(description="Each op's place in the forward pass of the uploaded model.")
    magnitudes: list[Number]
    labels: list[str]


class Profile(BaseModel):
    dtype: str = Field(description="The narrowest float type in the run.")
    largest: Number
    smallest: Number = Field(description="The type's smallest positive value.")
    series: list[Series]
    culprit_positions: dict[int, int] = Field({}, description="By rank.")


class StepRecord(BaseModel):
    step: int
    loss: Number | None = None
    gradient_norm: Number | None = None
    largest_weight: Number | None = None
    lr: Number | None = None
    scale: Number | None = None


class Run(BaseModel):
    model: str = Field("", description="The uploaded file's name.")
    format: str = ""
    options: dict[str, Any] = {}
    device: str = "cpu"
    versions: dict[str, str] = {}
    timings: dict[str, float] = Field({}, description="Seconds, by stage. `saving` includes loading the repair again.")
    ops: int = Field(0, description="Ops traced in the first run.")
    runs: int = Field(0, description="Times the model was run.")
    batch_size: int | None = None
    decisions: list[str] = Field([], description="How the batch was bound and cast.")
    not_checked: list[str] = []


class Report(BaseModel):
    """The result of a diagnosis."""

    schema_version: Literal[1] = 1
    verdict: Verdict
    summary: str
    culprits: list[Culprit] = []
    repair: Repair | None = None
    risks: list[Notice] = Field([], description="Not failing yet; the most pressing first.")
    harmless: list[Notice] = []
    profile: Profile | None = None
    history: list[StepRecord] = []
    run: Run = Run()

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.model_validate_json(Path(path).read_bytes())

    def to_json(self) -> str:
        return self.model_dump_json()

    def _repr_html_(self) -> str:
        from nanhunt.render import notebook_html  # render imports this module

        return notebook_html(self)
