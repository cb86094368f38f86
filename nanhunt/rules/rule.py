"""What a rule is, and what applying one gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nanhunt.batch.model import Array
from nanhunt.graph.edits import Edit
from nanhunt.graph.expr import Expr
from nanhunt.graph.model import Graph, Site
from nanhunt.report import Direction, FixKind


@dataclass(frozen=True)
class Trigger:
    """Values on which a rule's first form, or `example`, fails."""

    values: Mapping[str, Any]
    dtype: str = "float32"
    example: Expr | None = None


@dataclass(frozen=True, eq=False)
class Rule:
    """`forms` are (before, after) pairs, tried in order. A rule with none is applied by a move of the same name."""

    name: str
    kind: FixKind
    title: str
    why: str
    forms: tuple[tuple[Expr, Expr], ...] = ()
    trigger: Trigger | None = None
    causes: frozenset[str] = frozenset()  # if any, it applies to these alone
    extends: bool = False  # exact where the original is defined, and gives a limit or a subgradient where it is not


@dataclass(frozen=True)
class Scene:
    """A site that fails, as much as a rule may know of it."""

    graph: Graph
    site: Site
    direction: Direction
    cause: str
    dtype: str
    operands: Mapping[str, Any] = field(default_factory=dict)  # their values when it failed
    offender: str | None = None  # the operand that broke it
    bad: Array | None = None  # which elements of the result, or going backward of a gradient, are not finite


@dataclass(frozen=True)
class Candidate:
    rule: Rule
    edits: tuple[Edit, ...]
    variant: Any = None  # tells one rule's candidates apart, so that the same choice can be made in another layer
    unproven: bool = False  # it may change the function, so a trial must have something to compare it with
