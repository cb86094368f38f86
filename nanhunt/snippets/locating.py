"""Finds, in the lines that a model holds, the expression behind a site and behind each of its operands."""

import ast

from nanhunt.graph.model import Graph, Site
from nanhunt.snippets.statements import SourceTerms, Statement, called, statement_at

_SPELLINGS = {"rsub": "sub", "reciprocal": "div", "mm": "matmul", "bmm": "matmul", "clampmin": "clamp", "pow": "square"}
_FUNCTIONAL = ("F.", "nn.", "torch.nn.")


class Unsure(Exception):
    """The source does not show beyond doubt where an edit belongs."""


class Locator:
    """All sites must lie in one file. Its known lines grow with each site that is looked up."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.file: str | None = None
        self.lines: dict[int, str] = {}
        self.whole_lines = True  # with their indentation and neighbours, as a diff needs them
        self._statements: dict[int, Statement] = {}

    def statement(self, site: Site) -> Statement:
        source = site.source
        if site.anchor or source is None or source.code is None or self.file not in (None, source.file):
            raise Unsure
        self.file = source.file
        if source.context_start:
            self.lines |= dict(enumerate(source.context, source.context_start))
        else:
            self.lines[source.line], self.whole_lines = source.code, False
        if not (statement := statement_at(self.lines, source.line)):
            raise Unsure
        return self._statements.setdefault(statement.first, statement)

    def rank(self, site: Site) -> int:
        """Among the like ops of its line and module."""
        return self._twins(site).index(site)

    def node(self, site: Site, whole_call: bool = False) -> ast.expr:
        """With `whole_call`, an op inside a library function is stood for by the statement's one such call."""
        statement = self.statement(site)
        assert site.source is not None
        line = site.source.line - statement.first + 1
        on_line = (node for node in statement.expressions() if node.lineno <= line <= (node.end_lineno or line))
        calls = {node: parts[0] for node in on_line if (parts := called(node))}
        found = [node for node in calls if is_direct(site, node)]
        found = found or [node for node, name in calls.items() if name == (site.module or "").rpartition(".")[2]]
        if not found and whole_call:
            terms = SourceTerms(self.lines, statement)
            unknown = (node for node in calls if terms.define(terms.term(statement, node)) is None)
            library = [node for node in unknown if ast.unparse(node).startswith((*_FUNCTIONAL, "torch."))]
            found = library if len(library) == 1 else []
        if not found or len(self._twins(site)) % len(found):
            raise Unsure
        return found[self.rank(site) % len(found)]

    def same_block(self, first: Statement, last: Statement) -> bool:
        """Whether a name that is bound at the first is still bound at the last."""
        between = [self.lines.get(number, "?") for number in range(first.first, last.last + 1)]
        return bool(between) and all(line.startswith(first.indent) or not line.strip() for line in between)

    def _twins(self, site: Site) -> list[Site]:
        alike = (each for each in self.graph.sites if each.pattern == site.pattern)
        return [each for each in alike if each.module == site.module and not each.anchor]


def is_direct(site: Site, node: ast.expr) -> bool:
    """Whether the expression is the site's own op, and not a module or a function that holds it."""
    kind = site.kind.removeprefix("linalg").removeprefix("special").removeprefix("reduce")
    names = (kind, _SPELLINGS.get(kind), kind.removesuffix("loss"), kind.removesuffix("ex"))
    parts = called(node)
    return parts is not None and parts[0].replace("_", "") in names


def operand_node(site: Site, node: ast.expr, name: str) -> ast.expr | None:
    _, positional, keywords = called(node) or ("", [], {})
    if name in keywords:
        return keywords[name]
    index = list(site.operands).index(name)
    # torch.nn.functional orders its later arguments differently from the op behind it.
    comparable = 1 if not is_direct(site, node) else 2 if ast.unparse(node).startswith(_FUNCTIONAL) else len(positional)
    number_first = bool(positional) and isinstance(positional[0], ast.Constant)
    if isinstance(node, ast.BinOp) and (
        site.kind in ("rsub", "reciprocal") or (number_first and site.kind in ("add", "mul"))
    ):
        positional = positional[::-1]
    return positional[index] if index < min(comparable, len(positional)) else None
