"""Pushes a log inward through any formula of exponentials, so that none of them is ever formed."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Replace
from nanhunt.graph.expr import Call, Const, Expr, Ref, again, call, transform, walk
from nanhunt.graph.model import Graph
from nanhunt.rules.catalogue import EXACT, RULES
from nanhunt.rules.matcher import Terms, instantiate, simplify
from nanhunt.rules.patterns import DOWNSTREAM, MAX_ROOTS, covered_by
from nanhunt.rules.rule import Candidate, Scene

_MAX_DEPTH = 10
# The catalogue's own ways to take a log, except those that apply to any operand at all.
_LOG_FORMS = [
    (before.args[0], after)
    for rule in EXACT
    for before, after in rule.forms
    if isinstance(before, Call) and before.op == "log" and rule.name != "log1p"
]


def log_space(scene: Scene) -> Iterator[Candidate]:
    graph = scene.graph
    logs = _Logs(graph, scene.dtype)
    edits = []
    for root in graph.around([scene.site], down=DOWNSTREAM + 2)[:MAX_ROOTS]:
        meaning = graph.meaning(root) if root.id in graph.by_id else None
        if meaning and logs.terms.open(meaning) == meaning and (expr := logs.rewrite(meaning)) != meaning:
            edit = Replace(root.id, simplify(expr, logs.terms))
            if scene.site in (covered := covered_by(graph, edit)):
                edits.append((edit, covered))
    # Every reader of an overflowing exp must be rewritten, or it stays. A root inside another's formula need not be.
    inner = {site.id for _, covered in edits for site in covered[1:]}
    outermost = tuple(edit for edit, _ in edits if edit.site not in inner)
    for variant, chosen in enumerate(
        dict.fromkeys([outermost, tuple(edit for edit, _ in edits), *((edit,) for edit, _ in edits[:2])])
    ):
        if chosen:
            yield Candidate(RULES["log-space"], chosen, variant)


def subtract_maximum(scene: Scene) -> Iterator[Candidate]:
    graph, meaning = scene.graph, scene.graph.meaning(scene.site)
    if not (isinstance(meaning, Call) and meaning.op == "exp"):
        return
    terms = Terms.of(graph)
    twins = [site for site in graph.sites if site.op == scene.site.op and terms.same(Ref(site.outputs[0]), meaning)]
    later = [graph.meaning(site) for site in graph.around(twins, down=DOWNSTREAM)[:MAX_ROOTS]]
    calls = [part for each in later if each for part in walk(each) if isinstance(part, Call)]
    if any(part.op == "div" for part in calls):
        summed = [part.args[1] for part in calls if part.op in ("sum", "mean")]
        for dims in list(dict.fromkeys([*summed[:2], Const((-1,)), Const(None)])):
            shifted = ops.exp(meaning.args[0] - ops.detach(ops.amax(meaning.args[0], dims, True)))
            yield Candidate(
                RULES["subtract-maximum"], tuple(Replace(site.id, shifted) for site in twins), dims, unproven=True
            )


class _Logs:
    def __init__(self, graph: Graph, dtype: str) -> None:
        self.graph, self.dtype, self.terms = graph, dtype, Terms.of(graph)
        self.stable = cache(self._stable)

    def rewrite(self, meaning: Expr) -> Expr:
        def change(part: Expr) -> Expr | None:
            for spelling in self.terms.spellings(part) if isinstance(part, Call) else ():
                if spelling.op == "log":
                    return self.stable(spelling.args[0], 0)
                is_root = spelling.op == "sqrt" or (
                    spelling.op == "pow" and 0 < (self.terms.number(spelling.args[1]) or 0.5) < 1
                )
                if is_root and (inner := self.stable(spelling.args[0], 0)):
                    return ops.exp(inner * (spelling.args[1] if spelling.op == "pow" else 0.5))
                if spelling.op == "div" and (below := self.stable(spelling.args[1], 0)):
                    above = self.stable(spelling.args[0], 0)
                    return ops.exp(above - below) if above else spelling.args[0] * ops.exp(-below)
            return None

        return transform(meaning, change)

    def _log(self, expr: Expr, depth: int) -> Expr:
        value = self.terms.number(expr)
        if value is not None and value >= 0:
            return Const(math.log(value) if value else -math.inf)
        return self.stable(expr, depth) or ops.log(expr)

    def _stable(self, expr: Expr, depth: int) -> Expr | None:
        """log(expr), if there is a better way to it than through expr."""
        if depth > _MAX_DEPTH:
            return None
        depth += 1
        if isinstance(expr, Ref) and (site := self.graph.producer.get(expr.value)) and isinstance(site.meaning, Call):
            if site.meaning.op == "move" and len(site.outputs) == 1:
                name, source = site.refs[0]
                inner = self.stable(Ref(source), depth)
                return inner and again(site.id, {name: inner})
            if site.meaning.op in ops.TRANSPARENT:
                return self.stable(Ref(site.refs[0][1]), depth)
        for before, after in _LOG_FORMS:
            for bound in self.terms.match(before, expr, {}):
                if found := instantiate(after, bound, self.dtype, self.terms):
                    return found
        opened = self.terms.open(expr)
        return self._through(opened, depth) if isinstance(opened, Call) else None

    def _through(self, expr: Call, depth: int) -> Expr | None:
        op, args = expr.op, expr.args
        if op == "cumprod":
            return ops.cumsum(self._log(args[0], depth), args[1])
        if op == "pow" and self.terms.number(args[0]) is not None:
            return None
        operands = args[1:] if op == "where" else args[:2] if op in _TWO_OPERANDS else args[:1]
        if not any(self.stable(each, depth) for each in operands):
            return None
        first, *rest = (self._log(each, depth) for each in operands)
        if op in _TWO_OPERANDS:
            if op == "matmul":
                return (
                    self._shifted(first, (-1,), True, lambda scaled: scaled @ args[1])
                    if self.stable(args[0], depth)
                    else None
                )
            return _TWO_OPERANDS[op](first, rest[0])
        if op == "where":
            return ops.where(args[0], first, rest[0])
        if op in ("sum", "prod", "amax"):
            return call({"sum": "logsumexp", "prod": "sum", "amax": "amax"}[op], first, *args[1:])
        if op == "cumsum":
            return ops.logcumsumexp(first, args[1])
        if op == "mean":
            return self._shifted(first, args[1], args[2], lambda scaled: ops.mean(scaled, *args[1:]))
        return {"sqrt": first / 2, "abs": first, "pow": first * args[-1]}.get(op)

    @staticmethod
    def _shifted(logs: Expr, dims: object, keep: object, linear: Any) -> Expr:
        """The log of a linear map of exp(logs)."""
        scaled = ops.exp(logs - ops.detach(ops.amax(logs, dims, True)))
        return ops.log(linear(scaled)) + ops.detach(ops.amax(logs, dims, keep))


_TWO_OPERANDS: dict[str, Any] = {
    "mul": lambda a, b: a + b,
    "div": lambda a, b: a - b,
    "add": ops.logaddexp,
    "sub": lambda a, b: a + ops.log(-ops.expm1(b - a)),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "matmul": None,
}
