"""Exchanges expressions inside statements, and leaves every other character as the user wrote it."""

import ast
import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import NamedTuple

from nanhunt.graph import vocabulary as ops
from nanhunt.graph.expr import Again, Call, Expr, Ref, Var, repeated, walk
from nanhunt.rules.printing import ATOM, Printed, code
from nanhunt.snippets.locating import Locator, Unsure
from nanhunt.snippets.statements import Statement

_UNKNOWN_LINE = "\0"
_LAZY = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.comprehension)  # nothing may be moved out of these
_BINDS_TIGHTLY = (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Compare)
_LEVELS = {ast.Add: 4, ast.Sub: 4, ast.Mult: 5, ast.Div: 5, ast.MatMult: 5, ast.Pow: 7}


class Patch(NamedTuple):
    before: str
    after: str
    diff: str | None


class Splicer:
    def __init__(self, source: Locator) -> None:
        self.source = source
        self.texts: dict[ast.expr, Printed] = {}
        self._hoisted: dict[Statement, dict[str, str]] = defaultdict(dict)  # also the statements that change

    def put(self, statement: Statement, node: ast.expr, text: str) -> None:
        self._hoisted.setdefault(statement, {})
        self.texts[node] = text, _level(ast.parse(f"({text})", mode="eval").body)

    def put_expr(self, statement: Statement, node: ast.expr, expr: Expr, known: Mapping[Expr, Printed]) -> None:
        """What it would repeat is computed once, on a line before."""
        if any(isinstance(part, Again | Var | Ref) and part not in known for part in walk(expr)):
            raise Unsure
        names = dict(known)
        for part in () if any(isinstance(each, _LAZY) for each in ast.walk(statement.tree)) else repeated(expr):
            if not re.fullmatch(r"[\w.]+", text := code(part, names.get)):
                is_test = part.op in ops.PREDICATES if isinstance(part, Call) else re.search(r" [<>=!]=? ", text)
                names[part] = self.hoist(statement, text, "picked" if is_test else "operand"), ATOM
        self.put(statement, node, code(expr, names.get))

    def hoist(self, statement: Statement, text: str, stem: str) -> str:
        """`stem` should be a name that models seldom use, since not all of the function is in view."""
        hoisted = self._hoisted[statement]
        taken = {*re.findall(r"\w+", "\n".join(self.source.lines.values())), *hoisted.values()}
        free = (name for name in (stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))) if name not in taken)
        return hoisted.setdefault(text, next(free))

    def current(self, statement: Statement, node: ast.expr) -> Printed:
        """With the changes made so far."""
        return self.texts.get(node) or (self._spliced(statement, node, *statement.span(node)), _level(node))

    def call_method(self, statement: Statement, node: ast.expr, method: str) -> None:
        text, level = self.current(statement, node)
        self.put(statement, node, f"{text if level == ATOM else f'({text})'}.{method}")

    def result(self) -> Patch:
        if not self.texts:
            raise Unsure
        rewritten = {}
        for each in sorted(self._hoisted, key=lambda statement: statement.first):
            assignments = [f"{name} = {text}" for text, name in self._hoisted[each].items()]
            rewritten[each] = [*assignments, self._spliced(each, each.tree, 0, len(each.text))]
        before = "\n".join(each.text.replace(f"\n{each.indent}", "\n") for each in rewritten)
        after = "\n".join(text.replace(f"\n{each.indent}", "\n") for each, texts in rewritten.items() for text in texts)
        return Patch(before, after, self._diff(rewritten) if self.source.whole_lines else None)

    def _diff(self, rewritten: Mapping[Statement, list[str]]) -> str | None:
        known = self.source.lines
        start = min(known)
        if max(known) - start > 100_000:  # the numbers come from the upload
            return None
        old = [known.get(number, _UNKNOWN_LINE) for number in range(start, max(known) + 1)]
        new = list(old)
        for statement, texts in reversed(list(rewritten.items())):
            whole = "\n".join(statement.indent + text for text in texts)
            new[statement.first - start : statement.last - start + 1] = whole.split("\n")
        name = re.sub(r"[^\w.+-]", "_", PureWindowsPath(str(self.source.file)).name)
        diff = ""
        for line in difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=2, lineterm=""):
            if line.startswith("@@"):
                line = re.sub(r"(?<=[-+])\d+", lambda found: str(int(found[0]) + start - 1), line)
            diff += f"{line}\n"
        return None if _UNKNOWN_LINE in diff else diff

    def _spliced(self, statement: Statement, parent: ast.AST, start: int, end: int) -> str:
        pieces = []
        for node, owner in sorted(self._changed_under(parent), key=lambda pair: statement.span(pair[0])):
            (left, right), (text, level) = statement.span(node), self.texts[node]
            enclosed = statement.text[left - 1 : left] == "(" and statement.text[right : right + 1] == ")"
            if enclosed and level == ATOM and isinstance(owner, ast.BinOp):  # the user's own brackets are now needless
                left, right = left - 1, right + 1
            elif not enclosed and level < ATOM and isinstance(owner, _BINDS_TIGHTLY):
                text = f"({text})"
            pieces += [statement.text[start:left], text]
            start = right
        return "".join([*pieces, statement.text[start:end]])

    def _changed_under(self, parent: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.expr) and child in self.texts:
                yield child, parent
            else:
                yield from self._changed_under(child)


def original(statement: Statement, node: ast.expr) -> Printed:
    text = statement.source(node)
    return ast.unparse(node) if "\n" in text else text, _level(node)


def _level(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return _LEVELS.get(type(node.op), 0)
    if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
        return 6
    return ATOM if isinstance(node, ast.Name | ast.Call | ast.Attribute | ast.Subscript | ast.Constant) else 0
