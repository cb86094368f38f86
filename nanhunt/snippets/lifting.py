"""An edit as a pair of formulas, before and after, over named operands."""

from itertools import count
from pathlib import PureWindowsPath

from nanhunt.graph.edits import Edit, Replace, SetOperand, Widen
from nanhunt.graph.expr import Again, Const, Expr, Ref, Var, repeated, transform, walk
from nanhunt.graph.model import Graph, Site
from nanhunt.rules.matcher import Terms
from nanhunt.rules.printing import ATOM, Printed, code, literal

_NAMES = ("x", "y", "z", "u", "v", "w")
_MAX_DEPTH = 12
_REDUCTIONS = ("none", "mean", "sum")
_MAX_LISTED = 12


def lift(graph: Graph, edit: Replace) -> tuple[Expr, Expr, dict[Expr, Expr]]:
    """`before` opens the site's formula down to the values that the edit reads. Last come those values' names."""
    terms, numbers = Terms.of(graph), count()
    holes: dict[Expr, Expr] = {}

    def hole(ref: Expr) -> Expr:
        if ref not in holes:
            index = next(numbers)
            holes[ref] = Var(_NAMES[index] if index < len(_NAMES) else f"x{index}")
        return holes[ref]

    def opened(expr: Expr, depth: int) -> Expr:
        def change(part: Expr) -> Expr | None:
            if not isinstance(part, Ref):
                return None
            defined = terms.define(part)
            if isinstance(defined, Const):
                return defined
            return opened(defined, depth - 1) if defined and depth and part not in read else hole(part)

        return transform(expr, change)

    read = {part for part in walk(edit.expr) if isinstance(part, Ref)}
    before = opened(Ref(graph.by_id[edit.site].outputs[0]), _MAX_DEPTH)
    return before, transform(edit.expr, lambda part: hole(part) if isinstance(part, Ref) else None), holes


def general_snippet(graph: Graph, site: Site, edits: tuple[Edit, ...]) -> tuple[str | None, str]:
    """(before, after), for a model whose source is not at hand."""
    first = edits[0]
    if isinstance(first, Widen):
        return None, _widening(graph, first)
    if isinstance(first, Replace) and Ref(graph.by_id[first.site].outputs[0]) not in set(walk(first.expr)):
        return _formulas(graph, first)
    names: dict[Expr, str] = {operand: _identifier(name) for name, operand in reversed(list(site.operands.items()))}
    names |= {Ref(value): "result" for value in site.outputs[:1]}

    def leaf(part: Expr) -> Printed | None:
        return (names.get(part, "other"), ATOM) if isinstance(part, Ref) else None

    lines = []
    for edit in edits:
        if isinstance(edit, SetOperand) and edit.site == site.id:
            known = isinstance(edit.expr, Const)
            text = keyword_value(edit.name, edit.expr) if known else code(edit.expr, leaf)
            lines.append(
                f"{_identifier(edit.name)} = {text}  # {'pass this to' if known else 'just before'} {_label(site)}"
            )
        elif isinstance(edit, Replace) and edit.site == site.id:
            lines.append(f"result = {code(edit.expr, leaf)}  # just after {_label(site)}")
    return None, "\n".join(lines)


def _formulas(graph: Graph, edit: Replace) -> tuple[str, str]:
    before, after, holes = lift(graph, edit)
    used, names = set(walk(after)), dict[Expr, Printed]()

    def leaf(part: Expr) -> Printed | None:
        if isinstance(part, Again) and part not in names:
            return f"{_label(graph.by_id[part.site])}({code(part.args[0], leaf)}, ...)", ATOM
        return names.get(part)

    makers = {
        name: graph.producer.get(ref.value) for ref, name in holes.items() if name in used and isinstance(ref, Ref)
    }
    lines = [
        _comment(f"{code(name)} is the result of {site.label}, {_place(site)}") for name, site in makers.items() if site
    ]
    for part in (each for each in repeated(after) if not isinstance(each, Var)):
        lines.append(f"part_{len(names) + 1} = {code(part, leaf)}")
        names[part] = f"part_{len(names) + 1}", ATOM
    return code(before), "\n".join([*lines, code(after, leaf)])


def keyword_value(name: str, value: Expr) -> str:
    assert isinstance(value, Const)
    return f'"{_REDUCTIONS[value.value]}"' if name == "reduction" else literal(value.value)


def _identifier(name: str) -> str:
    return "x" if name in ("self", "input", "X") else "".join(each if each.isalnum() else "_" for each in name)


def _label(site: Site) -> str:
    return site.label if site.label.isidentifier() else "the op"


def _widening(graph: Graph, edit: Widen) -> str:
    sites = [site for site in graph.sites if site.id in edit.sites]
    if not sites:
        return f"loss = criterion(output.to(torch.{edit.dtype}), target)"
    places = list(dict.fromkeys(map(_place, sites)))
    lines = places[:_MAX_LISTED] + [f"and {len(places) - _MAX_LISTED} more"] * (len(places) > _MAX_LISTED)
    return "\n".join(map(_comment, [f"Compute these in {edit.dtype}, with no cast back in between:", *lines]))


def _comment(text: str) -> str:
    """Names and lines come from the upload, so nothing in them may end the comment."""
    return "# " + "".join(filter(str.isprintable, " ".join(text.split())))


def _place(site: Site) -> str:
    if site.source and site.source.code:
        return f"{PureWindowsPath(site.source.file).name}:{site.source.line}: {site.source.code}"
    return f"node {site.name}"
