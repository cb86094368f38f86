"""Guards that need no pattern. They work from the operands' values, so they carry ops that nobody listed."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from nanhunt import dtypes
from nanhunt.batch.model import Array
from nanhunt.distance import as_real
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Edit, Replace, SetOperand
from nanhunt.graph.expr import Call, Const, Expr, Ref
from nanhunt.graph.model import LOSS
from nanhunt.rules.catalogue import RULES, TOO_LARGE
from nanhunt.rules.matcher import Terms, simplify, type_constants
from nanhunt.rules.rule import Candidate, Scene

_MEAN, _SUM = 1, 2  # at::Reduction
_MATRIX_OPS = (
    "cholesky",
    "inv",
    "solve",
    "svd",
    "eig",
    "det",
    "slogdet",
    "logdet",
    "pinv",
    "qr",
    "lstsq",
    "lu",
    "matrixpower",
)
_ON_INFINITY = ("fully-masked-row", "zero-times-infinity", "undefined-on-infinity", "non-finite-constant")


def _candidate(rule: str, *edits: Edit, variant: Any = None) -> Candidate:
    return Candidate(RULES[rule], edits, variant)


def _tensors(scene: Scene) -> dict[str, tuple[Expr, Array]]:
    """The floating operands with their values, the offender first."""
    names = sorted(scene.site.operands, key=lambda name: name != scene.offender)
    return {
        name: (scene.site.operands[name], as_real(value))
        for name in names
        if isinstance(scene.site.operands[name], Ref)
        and isinstance(value := scene.operands.get(name), np.ndarray)
        and value.dtype.name in dtypes.FLOATS
    }


def _result(scene: Scene) -> Ref | None:
    return Ref(scene.site.outputs[0]) if scene.site.id != LOSS and scene.site.outputs else None


def _round(value: float) -> float:
    return 10.0 ** math.floor(math.log10(value))


def empty_mean(scene: Scene) -> Iterator[Candidate]:
    site, graph, result = scene.site, scene.graph, _result(scene)
    if scene.cause != "empty-reduction" or result is None:
        return
    for name, value in {"unbiased": False, "correction": 0}.items():
        if name in site.operands:
            yield _candidate("empty-mean", SetOperand(site.id, name, Const(value)), variant=name)
    first, meaning = next(iter(site.operands.values())), graph.meaning(site)

    def divided(total: Expr, ones: Expr, *over: object) -> Expr:
        count = ops.sum_(ops.cast(ones, dtypes.DType("float32")), *(over or (None, False)))
        return simplify(total / ops.maximum(count, 1.0), Terms.of(graph))

    if isinstance(meaning, Call) and meaning.op == "mean":
        over = meaning.args[1:]
        yield _candidate(
            "empty-mean", Replace(site.id, divided(ops.sum_(first, *over), ops.full_like(first, 1.0), *over))
        )
    elif scene.operands.get("reduction") == _MEAN and scene.operands.get("weight") is None:
        ignored = scene.operands.get("ignore_index")
        counted = ops.full_like(first, 1.0) if ignored is None else ~ops.eq(site.operands["target"], ignored)
        yield _candidate(
            "empty-mean", SetOperand(site.id, "reduction", Const(_SUM)), Replace(site.id, divided(result, counted))
        )


def finite_mask(scene: Scene) -> Iterator[Candidate]:
    """At the site itself, or at the one that wrote the constant."""
    largest = dtypes.limits(scene.dtype).largest
    sizes = (np.abs(values[np.isfinite(values)]).max(initial=0) for _, values in _tensors(scene).values())
    bound = min(_round(largest), 1e4 if max(sizes, default=0) < 1e3 else 1e9)  # far beyond the real values, and no more
    if scene.cause in (*_ON_INFINITY, "overflow", "rejected-value"):
        for name, operand in scene.site.operands.items():
            value = scene.graph.resolve(operand)
            if isinstance(value, Const) and isinstance(value.value, int | float) and not abs(value.value) <= largest:
                held = 0.0 if math.isnan(value.value) else math.copysign(bound, value.value)
                yield _candidate("finite-mask", SetOperand(scene.site.id, name, Const(held)), variant=name)
    if scene.cause in _ON_INFINITY:
        infinite = {name: operand for name, (operand, values) in _tensors(scene).items() if np.isinf(values).any()}
        edits = [
            SetOperand(scene.site.id, name, ops.clamp(operand, -bound, bound)) for name, operand in infinite.items()
        ]
        if edits:
            yield _candidate("finite-mask", *edits)
    for name, mask in scene.operands.items():
        # A fused attention op that takes its mask as booleans, and makes the -inf itself.
        if "mask" in name and isinstance(mask, np.ndarray) and mask.dtype == bool and scene.cause == "undefined-result":
            hidden = scene.site.operands[name]
            for variant, flipped in enumerate((~hidden, hidden)):
                dead = ops.eq(ops.sum_(ops.cast(flipped, dtypes.DType("float32")), (-1,), True), 0.0)
                opened = hidden | dead if variant else hidden & ~dead
                yield _candidate("finite-mask", SetOperand(scene.site.id, name, opened), variant=variant)


def fill_missing(scene: Scene) -> Iterator[Candidate]:
    if scene.cause == "unmasked-missing-value":
        missing = {
            name: operand for name, (operand, values) in _tensors(scene).items() if not np.isfinite(values).all()
        }
        for fill in (0.0, 1.0):
            edits = [
                SetOperand(scene.site.id, name, ops.where(ops.isfinite(each), each, fill))
                for name, each in missing.items()
            ]
            yield _candidate("fill-missing", *edits, variant=fill)


def zero_infinity(scene: Scene) -> Iterator[Candidate]:
    if "zero_infinity" in scene.site.operands:
        yield _candidate("zero-infinity", SetOperand(scene.site.id, "zero_infinity", Const(True)))


def raise_epsilon(scene: Scene) -> Iterator[Candidate]:
    for name in scene.site.operands.keys() & {"eps", "epsilon"}:
        given = scene.operands.get(name)
        for value in (1e-6, 1e-4):
            if isinstance(given, int | float) and given < value:
                yield _candidate("raise-epsilon", SetOperand(scene.site.id, name, Const(value)), variant=value)


def jitter(scene: Scene) -> Iterator[Candidate]:
    tensors = _tensors(scene)
    if not tensors or not (kind := scene.site.kind.removeprefix("linalg")).startswith(_MATRIX_OPS):
        return
    name = next(name for name in scene.site.operands if name in tensors)
    matrix, values = tensors[name]
    if values.ndim >= 2 and values.size:
        scale = _round(np.abs(values).max() or 1.0)
        slope = float(kind.startswith(("svd", "eig")))
        for share in (1e-4, 1e-3) if slope else (1e-6, 1e-5, 1e-4, 1e-3, 1e-2):
            moved = matrix + float(f"{scale * share:.0e}") * ops.ramp(matrix, slope)
            yield _candidate("jitter", SetOperand(scene.site.id, name, moved), variant=share)


def keep_in_domain(scene: Scene) -> Iterator[Candidate]:
    if scene.cause in (*TOO_LARGE, *_ON_INFINITY, "unmasked-missing-value", "empty-reduction", "poisoned-statistics"):
        return
    constants = type_constants(scene.dtype)
    floor, margin = (constants[name].value for name in ("floor", "margin"))  # type: ignore[attr-defined]
    domains = [
        (0.0, 1.0),
        (margin, 1 - margin),
        (floor, None),
        (margin, None),
        (margin - 1, 1 - margin),
        (1 + margin, None),
    ]
    found: list[tuple[float, int, SetOperand, object]] = []
    for name, (operand, values) in _tensors(scene).items():
        bad = scene.bad if scene.bad is not None and scene.bad.shape == values.shape else None
        for low, high in domains:
            outside = (values < low) | (values > (math.inf if high is None else high))
            if outside.any() and (bad is None or not (bad & ~outside).any()) and name not in ("weight", "bias"):
                clamped = ops.maximum(operand, low) if high is None else ops.clamp(operand, low, high)
                changed = float(np.abs(np.clip(values, low, high) - values).sum())
                found.append(
                    (round(changed, 3), len(found), SetOperand(scene.site.id, name, clamped), (name, low, high))
                )
    for *_, edit, variant in sorted(found)[:6]:
        yield _candidate("keep-in-domain", edit, variant=variant)
    for name, (operand, values) in _tensors(scene).items():
        if (values == 0).any():  # a fused op that divides by a norm
            nonzero = ops.where(ops.eq(operand, 0.0), max(margin, floor), operand)
            yield _candidate("keep-in-domain", SetOperand(scene.site.id, name, nonzero), variant=name)


def stop_singular_gradient(scene: Scene) -> Iterator[Candidate]:
    """`where` picks gradients as it picks values, so a NaN on the detached side goes no further."""
    tensors, bad = _tensors(scene), scene.bad
    if scene.direction != "backward" or bad is None:
        return
    # One operand's gradient may be undefined for some values of another, as an exponent's is for a negative base.
    for name, (operand, values) in tensors.items():
        for other, (cause, among) in tensors.items() if values.shape == bad.shape else ():
            causes = {"<": ((among < 0).any(), cause < 0.0), "0": ((among == 0).any(), ops.eq(cause, 0.0))}
            for variant, (occurs, test) in causes.items() if other != name and among.size > values.size else ():
                if occurs:
                    stopped = SetOperand(scene.site.id, name, ops.where(test, ops.detach(operand), operand))
                    yield _candidate("stop-singular-gradient", stopped, variant=(name, other, variant))
    points = {
        name: (operand, distinct)
        for name, (operand, values) in tensors.items()
        if values.shape == bad.shape and 0 < len(distinct := np.unique(values[bad])) <= 3
    }
    tests = [
        reduce(Expr.__or__, (ops.eq(operand, float(each)) for each in distinct))
        for operand, distinct in points.values()
    ]
    if tests:
        singular = reduce(Expr.__and__, tests)
        edits = [
            SetOperand(scene.site.id, name, ops.where(singular, ops.detach(each), each))
            for name, (each, _) in points.items()
        ]
        yield _candidate("stop-singular-gradient", *edits)


def limit_size(scene: Scene) -> Iterator[Candidate]:
    if scene.cause in (*TOO_LARGE, "poisoned-statistics"):
        # Turn after turn of a loop, a clamp would bring every element to the bound.
        yield from sorted(_bounded(scene), key=lambda each: bool(scene.site.scope) and each.rule.name != "rescale")


def _bounded(scene: Scene) -> Iterator[Candidate]:
    """The gentlest bound first. The ops that follow may need more room than this one."""
    largest = dtypes.limits(scene.dtype).largest
    bounds = {_round(each) for each in (largest / 2, largest**0.5 / 2, largest**0.25, largest**0.125)}
    bounds |= {float(int(share * math.log(largest))) for share in (0.9, 0.25)}  # for an op that holds an exp
    tensors, site = _tensors(scene), scene.site
    if (result := _result(scene)) and scene.direction == "forward" and scene.cause == "overflow":
        yield _candidate("saturate", Replace(site.id, ops.clamp(result, -max(bounds), max(bounds))))
    if not tensors:
        return
    name, (x, values) = next(iter(tensors.items()))
    twins = [each for each in tensors if site.operands[each] == x]
    size = np.abs(values).max(initial=0)
    for bound in sorted((each for each in bounds if each < size), reverse=True):
        scaled = x / ops.maximum(ops.amax(ops.abs_(x), (-1,), True) / bound, 1.0)
        for rule, limited in {"saturate": ops.clamp(x, -bound, bound), "rescale": scaled}.items():
            yield _candidate(rule, *(SetOperand(site.id, each, limited) for each in twins), variant=(name, bound))


def mask_undefined(scene: Scene) -> Iterator[Candidate]:
    result = _result(scene)
    undefined = scene.cause in (
        "undefined-result",
        "empty-reduction",
        "outside-domain",
        "undefined-on-infinity",
        "fully-masked-row",
    )
    if result and undefined and scene.direction == "forward":
        site = scene.site
        masked = Replace(site.id, ops.where(ops.isfinite(result), result, 0.0))
        yield _candidate("mask-undefined", masked)
        for name, (operand, values) in _tensors(scene).items():
            if (
                scene.bad is not None
                and values.shape == scene.bad.shape
                and len(distinct := np.unique(values[scene.bad])) <= 3
            ):
                at = reduce(Expr.__or__, (ops.eq(operand, float(each)) for each in distinct))
                safe = SetOperand(site.id, name, ops.where(at, 0.5, operand))
                yield _candidate("mask-undefined", safe, Replace(site.id, ops.where(at, 0.0, result)), variant=name)


def initialise(scene: Scene) -> Iterator[Candidate]:
    if scene.cause == "uninitialised-memory" and (result := _result(scene)):
        yield _candidate("initialise", Replace(scene.site.id, ops.full_like(result, 0.0)))


MOVES = (
    *(initialise, fill_missing, zero_infinity, empty_mean, finite_mask, raise_epsilon, jitter),
    *(stop_singular_gradient, keep_in_domain, limit_size, mask_undefined),
)
