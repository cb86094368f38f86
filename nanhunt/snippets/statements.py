"""The lines of Python that a model holds, parsed one statement at a time. Nothing here runs them."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nanhunt.backends.pytorch.meanings import meaning
from nanhunt.graph.expr import Const, Expr, Ref, call, substitute
from nanhunt.rules.matcher import Terms

MAX_LINES, MAX_CHARACTERS = 10, 2000  # of one statement
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}
_NAMESPACES = re.compile(r"(torch|th|F|nn|functional)(\.(nn|functional|linalg|special))*")
_ALIASES = {
    "logsigmoid": "log_sigmoid",
    "vector_norm": "linalg_vector_norm",
    "float": "to",
    "half": "to",
    "double": "to",
}
_PARAMETERS = {
    **dict.fromkeys(("sum", "mean", "prod", "amax", "logsumexp"), ("dim", "keepdim")),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "cumprod"), ("dim",)),
    **dict.fromkeys(("clamp", "clip"), ("min", "max")),
    "norm": ("p", "dim", "keepdim"),
    "linalg_vector_norm": ("ord", "dim", "keepdim"),
    "masked_fill": ("mask", "value"),
}
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)


@dataclass(frozen=True, eq=False)
class Statement:
    first: int
    last: int
    indent: str
    text: str  # without the first line's indentation
    tree: ast.stmt

    def span(self, node: ast.expr) -> tuple[int, int]:
        lines = self.text.encode().split(b"\n")

        def offset(line: int, column: int) -> int:
            return len(b"\n".join([*lines[: line - 1], lines[line - 1][:column]]).decode())

        return offset(node.lineno, node.col_offset), offset(node.end_lineno or 1, node.end_col_offset or 0)

    def source(self, node: ast.expr) -> str:
        start, end = self.span(node)
        return self.text[start:end]

    def expressions(self, node: ast.AST | None = None) -> Iterator[ast.expr]:
        """In the order of evaluation."""
        for child in ast.iter_child_nodes(node or self.tree):
            yield from self.expressions(child)
            if isinstance(child, ast.expr):
                yield child


def statement_at(lines: dict[int, str], line: int) -> Statement | None:
    """The longest simple statement that covers the line: a middle line of a long call may parse by itself."""
    for first in range(line - MAX_LINES, line + 1):
        for last in range(line, first + MAX_LINES + 1):
            if not all(number in lines for number in range(first, last + 1)):
                break
            whole = "\n".join(lines[number] for number in range(first, last + 1))
            text = whole.lstrip(" \t")
            try:
                body = ast.parse(text).body if len(text) <= MAX_CHARACTERS else []
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue
            if (
                len(body) == 1
                and isinstance(body[0], _SIMPLE)
                and body[0].lineno == 1
                and body[0].end_lineno == last - first + 1
            ):
                return Statement(first, last, whole[: len(whole) - len(text)], text, body[0])
            break
    return None


def called(node: ast.expr) -> tuple[str, list[ast.expr], dict[str, ast.expr]] | None:
    """An operator, a torch function or a method, as its name, its operands and its keywords."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)], [node.left, node.right], {}
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return "neg", [node.operand], {}
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return None
    owner = ast.unparse(node.func.value)
    receiver = [] if _NAMESPACES.fullmatch(owner) or owner == "self" else [node.func.value]
    return node.func.attr, [*receiver, *node.args], {each.arg: each.value for each in node.keywords if each.arg}


class SourceTerms(Terms):
    """A statement's expressions as terms. A name opens into the assignment above it, if that still holds."""

    def __init__(self, lines: dict[int, str], statement: Statement) -> None:
        super().__init__(self._define)
        self.nodes: dict[str, tuple[Statement, ast.expr]] = {}
        self.assigned = _assignments_before(lines, statement)

    def term(self, statement: Statement, node: ast.expr) -> Ref:
        self.nodes.setdefault(key := ast.dump(node), (statement, node))
        return Ref(key)

    def _define(self, ref: Ref) -> Expr | None:
        statement, node = self.nodes[ref.value]
        if (value := _literal(node)) is not ...:
            return Const(value)
        if isinstance(node, ast.Name):
            return self.term(*self.assigned[node.id]) if node.id in self.assigned else None
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in ("T", "mT")):
            return call("move", self.term(statement, node.value))
        if not (parts := called(node)) or not parts[1] or parts[0].endswith("_"):
            return None
        name, positional, keywords = _ALIASES.get(parts[0], parts[0]), parts[1], parts[2]
        if name == "where" and isinstance(node, ast.Call) and len(positional) > len(node.args):
            return None  # the method takes its operands in another order
        names = ("self", *_PARAMETERS.get(name, ("other", "third", "fourth")))
        given = dict(zip(names, positional, strict=False)) | {
            {"axis": "dim"}.get(key, key): each for key, each in keywords.items()
        }
        literals = {key: value for key, each in given.items() if (value := _literal(each)) is not ...}
        formula = meaning(name, list(given), literals)
        return formula and substitute(formula, {key: self.term(statement, each) for key, each in given.items()})


def _literal(node: ast.expr) -> Any:
    """Ellipsis if it is none."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError):
        return ...
    if isinstance(value, list | tuple):
        return tuple(value) if all(isinstance(item, int) for item in value) else ...
    return value if isinstance(value, int | float | None) else ...


def _assignments_before(lines: dict[int, str], statement: Statement) -> dict[str, tuple[Statement, ast.expr]]:
    found: dict[str, tuple[Statement, ast.expr]] = {}
    changed: set[str] = set()
    line = statement.first - 1
    while line in lines:
        if not lines[line].strip() or lines[line].lstrip().startswith("#"):
            line -= 1
            continue
        earlier = statement_at(lines, line)
        if earlier is None or earlier.indent != statement.indent or not isinstance(earlier.tree, ast.Assign):
            break
        names = [each for each in ast.walk(earlier.tree) if isinstance(each, ast.Name)]
        target, stale = earlier.tree.targets[0], set(changed)
        changed |= {each.id for part in earlier.tree.targets for each in ast.walk(part) if isinstance(each, ast.Name)}
        reads = {each.id for each in names if isinstance(each.ctx, ast.Load)}
        if isinstance(target, ast.Name) and target.id not in stale and reads.isdisjoint(changed):
            found[target.id] = earlier, earlier.tree.value
        line = earlier.first - 1
    return found
