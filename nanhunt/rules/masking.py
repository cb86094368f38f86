"""Exact moves for an op that is undefined at points where its result is not needed, or has a limit."""

import math
from collections.abc import Iterator

import numpy as np

from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Replace
from nanhunt.graph.evaluate import ELEMENTWISE, evaluate
from nanhunt.graph.expr import Call, Const, Expr, Ref, again, substitute, transform, walk
from nanhunt.graph.model import Graph
from nanhunt.rules.catalogue import RULES
from nanhunt.rules.matcher import Terms, simplify
from nanhunt.rules.patterns import DOWNSTREAM, MAX_ROOTS
from nanhunt.rules.rule import Candidate, Scene

_ELEMENTWISE = ELEMENTWISE | {"where", "sigmoid", "softplus", "erf", "clone"}
SAFE = 0.5  # inside the domain of log, sqrt, acos, atanh and division alike


def two_sided_where(scene: Scene) -> Iterator[Candidate]:
    """Finds the `where` or the mask that discards the bad elements, and applies its condition to the operand too."""
    graph = scene.graph
    if (
        scene.cause == "rejected-value"
        or scene.offender is None
        or not isinstance(scene.site.operands.get(scene.offender), Ref)
    ):
        return
    later = graph.around([scene.site], down=DOWNSTREAM)[:MAX_ROOTS]
    tainted = {value for site in later for value in site.outputs}
    for root in later[1:]:
        meaning = graph.meaning(root)
        if (
            not isinstance(meaning, Call)
            or meaning.op not in ("where", "mul")
            or any(isinstance(arg, Call) for arg in meaning.args)
        ):
            continue
        for side, branch in enumerate(meaning.args):
            if isinstance(branch, Ref) and branch.value in tainted and (meaning.op, side) != ("where", 0):
                discarded = _discarded(graph, meaning, side)
                if discarded and (safe := _recomputed(scene, branch, discarded, tainted)):
                    expr = Call(meaning.op, (*meaning.args[:side], safe, *meaning.args[side + 1 :]))
                    edit = Replace(root.id, simplify(expr, Terms.of(graph)))
                    yield Candidate(
                        RULES["two-sided-where"], (edit,), (root.pattern, side), unproven=scene.site.meaning is None
                    )


def _discarded(graph: Graph, meaning: Call, side: int) -> Expr | None:
    if meaning.op == "where":
        return ~meaning.args[0] if side == 1 else meaning.args[0]
    factor = meaning.args[1 - side]
    if graph.dtype(factor) is None or isinstance(graph.resolve(factor), Const):
        return None
    return ~factor if graph.dtype(factor) == "bool" else ops.eq(factor, 0.0)


def _recomputed(scene: Scene, value: Ref, discarded: Expr, tainted: set[str]) -> Expr | None:
    """The value computed afresh, from a harmless operand wherever it will be discarded."""
    site = scene.graph.producer[value.value]
    # Only through elementwise ops does a discarded element affect nothing else.
    elementwise = site.meaning is not None and all(
        part.op in _ELEMENTWISE for part in walk(site.meaning) if isinstance(part, Call)
    )
    same_shape = scene.bad is not None and np.shape(scene.operands.get(str(scene.offender), 0)) == scene.bad.shape
    if len(site.outputs) != 1 or not (elementwise or (site is scene.site and site.meaning is None and same_shape)):
        return None
    changed: dict[str, Expr] = {}
    if site is scene.site:
        operand = site.operands[str(scene.offender)]
        negated = isinstance(discarded, Call) and discarded.op == "not"
        safe = ops.where(discarded.args[0], operand, SAFE) if negated else ops.where(discarded, SAFE, operand)  # type: ignore[attr-defined]
        changed[str(scene.offender)] = safe
    else:
        for name, source in site.refs:
            if source in tainted:
                if (inner := _recomputed(scene, Ref(source), discarded, tainted)) is None:
                    return None
                changed[name] = inner
    if site.meaning is None or any(isinstance(part, Call) and part.op == "same" for part in walk(site.meaning)):
        return again(site.id, changed)
    return substitute(site.meaning, {**site.operands, **changed})


def removable_singularity(scene: Scene) -> Iterator[Candidate]:
    """A ratio of two functions of one variable that both vanish with it."""
    graph, terms = scene.graph, Terms.of(scene.graph)
    if scene.cause != "division-by-zero":
        return
    for root in graph.around([scene.site], down=1):
        meaning = graph.meaning(root)
        for ratio in (each for each in terms.spellings(meaning) if each.op == "div") if meaning else ():
            # The numerator may have a factor that does not vanish, as in v * sin(t) / t.
            products = [each.args for each in terms.spellings(ratio.args[0]) if each.op == "mul"]
            for factor, above in [(Const(1.0), ratio.args[0]), *products]:
                if (mended := _with_limit(terms, above, ratio.args[1])) is not None:
                    edit = Replace(root.id, simplify(factor * mended, terms))
                    yield Candidate(RULES["removable-singularity"], (edit,))
                    return


def _with_limit(terms: Terms, above: Expr, below: Expr) -> Expr | None:
    for variable in _values_under(terms, below):
        formula = _in_terms_of(terms, above / below, variable, depth=6)
        if formula and (limit := _limit(formula, variable)) is not None:
            singular = ops.eq(below, 0.0)
            return ops.where(singular, limit, transform(formula, {variable: ops.where(singular, SAFE, variable)}.get))
    return None


def _values_under(terms: Terms, expr: Expr, depth: int = 4) -> Iterator[Expr]:
    if terms.number(expr) is None:
        if isinstance(expr, Ref):
            yield expr
        opened = terms.open(expr)
        for arg in opened.args if depth and isinstance(opened, Call) and opened.op in ELEMENTWISE else ():
            yield from _values_under(terms, arg, depth - 1)


def _in_terms_of(terms: Terms, expr: Expr, variable: Expr, depth: int) -> Expr | None:
    if terms.same(expr, variable):
        return variable
    if (value := terms.number(expr)) is not None:
        return Const(value)
    opened = terms.open(expr)
    if not (depth and isinstance(opened, Call) and opened.op in ELEMENTWISE):
        return None
    args = [_in_terms_of(terms, arg, variable, depth - 1) for arg in opened.args]
    return None if None in args else Call(opened.op, tuple(arg for arg in args if arg))


def _limit(formula: Expr, variable: Expr) -> float | None:
    """By extrapolating from three points on each side. None unless the two sides settle on one number."""
    if not math.isnan(evaluate(formula, {variable: 0.0})):
        return None
    estimates = []
    for side in (1, -1):
        near, middle, far = evaluate(formula, {variable: side * np.array([1e-3, 2e-3, 3e-3])})
        if math.isfinite(near):
            estimates += [3 * near - 3 * middle + far, 2 * near - middle]
    if not estimates or np.ptp(estimates) > 1e-4 * max(1, abs(estimates[0])):
        return None
    return round(float(estimates[0]), 6)
