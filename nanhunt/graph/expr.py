"""Expressions: the one language for what an op means, what a rule matches and what an edit inserts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


class Expr:
    """Arithmetic and comparison build a `Call`. `==` compares structure, so equality is spelled `eq`."""

    __slots__ = ()

    def __add__(self, other: Operand) -> Call:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Call:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Call:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Call:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Call:
        return call("mul", self, other)

    def __rmul__(self, other: Operand) -> Call:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Call:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Call:
        return call("div", other, self)

    def __pow__(self, other: Operand) -> Call:
        return call("pow", self, other)

    def __matmul__(self, other: Operand) -> Call:
        return call("matmul", self, other)

    def __neg__(self) -> Call:
        return call("neg", self)

    def __lt__(self, other: Operand) -> Call:
        return call("lt", self, other)

    def __gt__(self, other: Operand) -> Call:
        return call("gt", self, other)

    def __and__(self, other: Operand) -> Call:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Call:
        return call("or", self, other)

    def __invert__(self) -> Call:
        return call("not", self)


Operand = Expr | float


@dataclass(frozen=True, slots=True)
class Var(Expr):
    """A hole: in a rule, what the matcher binds; in a site's meaning, the operand of that name."""

    name: str


@dataclass(frozen=True, slots=True)
class Const(Expr):
    value: Any


@dataclass(frozen=True, slots=True)
class Ref(Expr):
    """A value of the graph."""

    value: str


@dataclass(frozen=True, slots=True)
class Call(Expr):
    """One of the primitives in `vocabulary`, which every backend can lower."""

    op: str
    args: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Again(Expr):
    """The op of an existing site, whatever it is, with some operands exchanged."""

    site: str
    names: tuple[str, ...]
    args: tuple[Expr, ...]


def call(op: str, *args: Any) -> Call:
    return Call(op, tuple(arg if isinstance(arg, Expr) else Const(arg) for arg in args))


def again(site: str, operands: Mapping[str, Expr]) -> Again:
    return Again(site, tuple(operands), tuple(operands.values()))


def walk(expr: Expr) -> Iterator[Expr]:
    yield expr
    if isinstance(expr, Call | Again):
        for arg in expr.args:
            yield from walk(arg)


def transform(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost parts for which `change` returns something."""
    if (changed := change(expr)) is not None:
        return changed
    if isinstance(expr, Call):
        return Call(expr.op, tuple(transform(arg, change) for arg in expr.args))
    if isinstance(expr, Again):
        return Again(expr.site, expr.names, tuple(transform(arg, change) for arg in expr.args))
    return expr


def substitute(expr: Expr, bindings: Mapping[str, Expr]) -> Expr:
    return transform(expr, lambda part: bindings.get(part.name) if isinstance(part, Var) else None)


def number(expr: Expr) -> float | None:
    if isinstance(expr, Const) and isinstance(expr.value, int | float):
        return float(expr.value)
    return None


def repeated(expr: Expr) -> list[Expr]:
    """The parts that would be written more than once, the innermost first."""
    uses, order = Counter[Expr](), []

    def visit(part: Expr) -> None:
        uses[part] += 1
        if uses[part] == 1:
            for arg in part.args if isinstance(part, Call | Again) else ():
                visit(arg)
            order.append(part)

    visit(expr)
    return [part for part in order if uses[part] > 1 and not isinstance(part, Const)]
