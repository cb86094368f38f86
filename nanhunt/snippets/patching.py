"""Carries a graph edit over to the user's own lines. It gives up wherever it is not sure."""

import ast
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import NamedTuple

from nanhunt import dtypes
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Edit, Replace, SetOperand, Widen
from nanhunt.graph.expr import Again, Call, Const, Expr, Ref, Var, transform, walk
from nanhunt.graph.model import Graph, Site
from nanhunt.rules.matcher import instantiate
from nanhunt.rules.printing import ATOM, Printed, code
from nanhunt.rules.rule import Rule
from nanhunt.snippets.lifting import keyword_value, lift
from nanhunt.snippets.statements import SourceTerms, Statement, called, statement_at

_UNKNOWN_LINE = "\0"
_SPELLED_AS = {
    "rsub": "sub",
    "reciprocal": "div",
    "mm": "matmul",
    "bmm": "matmul",
    "clampmin": "clamp",
    "clip": "clamp",
}
_LAZY = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.comprehension)  # nothing may be moved out of these
_MAX_WIDENED = 40


class Patch(NamedTuple):
    before: str
    after: str
    diff: str | None


class _Unsure(Exception):
    pass


def patch(graph: Graph, edits: tuple[Edit, ...], rule: Rule, variant: object, dtype: str) -> Patch | None:
    patcher = _Patcher(graph, dtype)
    forms = [rule.forms[variant[0]]] if rule.forms and isinstance(variant, tuple) else []
    try:
        for edit in edits:
            match edit:
                case Replace():
                    patcher.replace(edit, forms)
                case SetOperand():
                    patcher.set_operand(edit)
                case Widen():
                    patcher.widen(edit)
        return patcher.result()
    except _Unsure:
        return None


class _Patcher:
    def __init__(self, graph: Graph, dtype: str) -> None:
        self.graph, self.dtype = graph, dtype
        self.file: str | None = None
        self.lines: dict[int, str] = {}
        self.whole_lines = True  # with their indentation and neighbours, as a diff needs them
        self.statements: dict[int, Statement] = {}
        self.texts: dict[ast.expr, Printed] = {}  # the nodes that change
        self.hoisted: dict[Statement, dict[str, str]] = defaultdict(dict)
        self.done: set[object] = set()

    def replace(self, edit: Replace, forms: list[tuple[Expr, Expr]]) -> None:
        site = self._site(edit.site)
        statement = self._statement(site)
        if self._repeats("replace", site):
            return
        if (result := Ref(site.outputs[0])) in set(walk(edit.expr)):
            node = self._locate(site)
            if site.kind in ops.UNINITIALISED:
                self.texts[node] = re.sub(r"empty(?=(_like)?\()", "zeros", statement.source(node), count=1), ATOM
                return
            known = {result: self._render(statement, node), **self._operands(site, node, edit.expr)}
            self._set(statement, node, edit.expr, known)
            return
        terms = SourceTerms(self.lines, statement)
        before, after = lift(self.graph, edit)
        before = transform(before, _without_casts)
        for pattern, replacement in [*forms, (before, after)]:
            matches = {
                node: bound
                for node in statement.expressions()
                if called(node) and not _is_cast(node)
                for bound in [next(terms.match(pattern, terms.term(statement, node), {}), None)]
                if bound is not None
            }
            if not matches:
                continue
            node = next(iter(matches)) if len(matches) == 1 else self._locate(site)
            if node in matches and (expr := instantiate(replacement, matches[node], self.dtype, terms)):
                known = {ref: _text(*terms.nodes[ref.value]) for ref in walk(expr) if isinstance(ref, Ref)}
                self._set(statement, node, expr, known)
                return
        raise _Unsure

    def set_operand(self, edit: SetOperand) -> None:
        site = self._site(edit.site)
        statement, node = self._statement(site), self._locate(site)
        if self._repeats(edit.name, site):
            return
        operand = self._operand(site, node, edit.name)
        if operand is not None:
            text = (keyword_value(edit.name, edit.expr), ATOM) if isinstance(edit.expr, Const) else None
            self._set(
                statement,
                operand,
                Ref("") if text else edit.expr,
                {Ref(""): text} if text else self._operands(site, node, edit.expr),
            )
        elif (
            isinstance(edit.expr, Const)
            and isinstance(node, ast.Call)
            and len(node.args) <= 4
            and self._is_direct(site, node)
        ):
            opening = self._render(statement, node)[0].removesuffix(")").rstrip().removesuffix(",")
            comma = ", " if node.args or node.keywords else ""
            self.texts[node] = f"{opening}{comma}{edit.name}={keyword_value(edit.name, edit.expr)})", ATOM
        else:
            raise _Unsure

    def widen(self, edit: Widen) -> None:
        """One wide operand is enough for an elementwise op, since PyTorch promotes the others."""
        graph = self.graph
        sites = [site for site in graph.sites if site.id in edit.sites]
        if (
            not sites
            or len(sites) != len(edit.sites)
            or len(sites) > _MAX_WIDENED
            or edit.dtype != "float32"
            or edit.autocast
        ):
            raise _Unsure
        inside = {value for site in sites for value in site.outputs}
        like: tuple[Statement, str] | None = None
        for site in sites:
            statement = self._statement(site)
            narrow = [
                name for name, value in site.refs() if value not in inside and graph.dtypes.get(value) in dtypes.HALVES
            ]
            fed = any(value in inside for _, value in site.refs())
            for name in narrow if site.kind in ops.PRODUCTS else () if fed else narrow[:1]:
                node = self._locate(site, whole_call=True)
                if not self._is_direct(site, node) and site.kind in ops.PRODUCTS:
                    raise _Unsure  # its weights are out of reach
                operand = (
                    self._operand(site, node, name)
                    if self._is_direct(site, node)
                    else next(iter(_parts(node)[1]), None)
                )
                if operand is None:
                    raise _Unsure
                if operand not in self.texts:
                    self.texts[operand] = f"{_atom(self._render(statement, operand))}.float()", ATOM
                like = like or ((statement, typed) if (typed := _name_with_its_type(operand)) else None)
        exits = [
            site
            for site in sites
            for value in site.outputs
            if graph.dtypes.get(value) in dtypes.HALVES and value not in edit.wide_outputs
            if any(user.id not in edit.sites for user in graph.users.get(value, ()))
        ]
        for statement, node in dict.fromkeys(
            (self._statement(site), self._locate(site, whole_call=True)) for site in exits
        ):
            back = f"torch.{self.dtype}"
            if like and like[0] is statement:
                back = f"{like[1]}.dtype"
            elif (
                like
                and statement.indent.startswith(like[0].indent)
                and statement.first > like[0].first
                and not self._leaves_function(like[0], statement)
            ):
                back = self._hoist(like[0], f"{like[1]}.dtype", "dtype")
            self.texts[node] = f"{_atom(self._render(statement, node))}.to({back})", ATOM

    def _leaves_function(self, first: Statement, last: Statement) -> bool:
        between = (self.lines.get(number, "def ") for number in range(first.first, last.first))
        return any(
            line.strip() and (line.lstrip().startswith("def ") or not line.startswith(first.indent)) for line in between
        )

    def result(self) -> Patch:
        changed = [
            each
            for _, each in sorted(self.statements.items())
            if any(node in self.texts for node in each.expressions())
        ]
        if not changed:
            raise _Unsure
        rewritten = {
            each: [
                *(f"{name} = {text}" for text, name in self.hoisted[each].items()),
                self._spliced(each, each.tree, 0, len(each.text)),
            ]
            for each in changed
        }
        before = "\n".join(each.text.replace(f"\n{each.indent}", "\n") for each in changed)
        after = "\n".join(text.replace(f"\n{each.indent}", "\n") for each, texts in rewritten.items() for text in texts)
        return Patch(before, after, self._diff(rewritten) if self.whole_lines else None)

    def _diff(self, rewritten: Mapping[Statement, list[str]]) -> str | None:
        start = min(self.lines)
        old = [self.lines.get(number, _UNKNOWN_LINE) for number in range(start, max(self.lines) + 1)]
        new = list(old)
        for statement, texts in reversed(list(rewritten.items())):
            new[statement.first - start : statement.last - start + 1] = "\n".join(
                statement.indent + text for text in texts
            ).split("\n")
        name = re.sub(r"[^\w.+-]", "_", PureWindowsPath(str(self.file)).name)
        lines = list(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=2, lineterm=""))
        if any(_UNKNOWN_LINE in line for line in lines):
            return None

        def renumber(line: str) -> str:
            return (
                re.sub(r"(?<=[-+])\d+", lambda found: str(int(found[0]) + start - 1), line)
                if line.startswith("@@")
                else line
            )

        return "".join(f"{renumber(line)}\n" for line in lines)

    def _site(self, site_id: str) -> Site:
        if site_id not in self.graph.by_id or self.graph.by_id[site_id].anchor:
            raise _Unsure
        return self.graph.by_id[site_id]

    def _repeats(self, what: str, site: Site) -> bool:
        """The same line in another layer."""
        key = what, site.pattern, self._rank(site)
        repeated = key in self.done
        self.done.add(key)
        return repeated

    def _statement(self, site: Site) -> Statement:
        source = site.source
        if source is None or source.code is None or self.file not in (None, source.file):
            raise _Unsure
        self.file = source.file
        self.whole_lines &= source.context_start is not None
        self.lines |= (
            dict(enumerate(source.context, source.context_start))
            if source.context_start
            else {source.line: source.code}
        )
        if not (statement := statement_at(self.lines, source.line)):
            raise _Unsure
        return self.statements.setdefault(statement.first, statement)

    def _twins(self, site: Site) -> list[Site]:
        return [
            each
            for each in self.graph.sites
            if each.pattern == site.pattern and each.module == site.module and not each.anchor
        ]

    def _rank(self, site: Site) -> int:
        return self._twins(site).index(site)

    def _locate(self, site: Site, whole_call: bool = False) -> ast.expr:
        """With `whole_call`, an op inside a library function is stood for by the statement's one such call."""
        statement = self._statement(site)
        assert site.source is not None
        line = site.source.line - statement.first + 1
        calls = [
            node
            for node in statement.expressions()
            if called(node) and node.lineno <= line <= (node.end_lineno or line)
        ]
        found = [node for node in calls if self._is_direct(site, node)]
        found = found or [node for node in calls if site.module and _parts(node)[0] == site.module.rpartition(".")[2]]
        if not found and whole_call:
            terms = SourceTerms(self.lines, statement)
            found = [
                node
                for node in calls
                if terms.define(terms.term(statement, node)) is None
                and ast.unparse(node).startswith(("F.", "torch.", "nn."))
            ]
            found = found if len(found) == 1 else []
        if not found or len(self._twins(site)) % len(found):
            raise _Unsure
        return found[self._rank(site) % len(found)]

    def _is_direct(self, site: Site, node: ast.expr) -> bool:
        name = _parts(node)[0].replace("_", "")
        kind = site.kind.removeprefix("linalg").removeprefix("special").removeprefix("reduce")
        return name in (kind, _SPELLED_AS.get(kind), kind.removesuffix("loss"), kind.removesuffix("ex")) or (
            name,
            kind,
        ) == ("square", "pow")

    def _operand(self, site: Site, node: ast.expr, name: str) -> ast.expr | None:
        _, positional, keywords = _parts(node)
        index = list(site.operands).index(name)
        if name in keywords:
            return keywords[name]
        # torch.nn.functional orders its later arguments differently from the op behind it.
        comparable = index == 0 or (
            self._is_direct(site, node) and (index < 2 or not ast.unparse(node).startswith(("F.", "nn.", "torch.nn.")))
        )
        if site.kind in ("rsub", "reciprocal") or (site.kind in ("add", "mul") and _has_number_first(positional)):
            positional = positional[::-1]
        return positional[index] if comparable and index < len(positional) else None

    def _operands(self, site: Site, node: ast.expr, expr: Expr) -> dict[Expr, Printed]:
        wanted, statement = set(walk(expr)), self._statement(site)
        nodes = {
            operand: self._operand(site, node, name)
            for name, operand in site.operands.items()
            if operand in wanted and isinstance(operand, Ref)
        }
        return {operand: _text(statement, each) for operand, each in nodes.items() if each is not None}

    def _set(self, statement: Statement, node: ast.expr, expr: Expr, known: Mapping[Expr, Printed]) -> None:
        if any(isinstance(part, Again | Var | Ref) and part not in known for part in walk(expr)):
            raise _Unsure
        names = dict(known)
        if not any(isinstance(each, _LAZY) for each in ast.walk(statement.tree)):
            for part in _repeated(expr):
                text = code(part, names.get)
                if not re.fullmatch(r"[\w.]+", text):
                    names[part] = (
                        self._hoist(statement, text, "mask" if self._is_mask(part, text) else "value"),
                        ATOM,
                    )
        text = code(expr, names.get)
        self.texts[node] = text, _binding(ast.parse(f"({text})", mode="eval").body)

    @staticmethod
    def _is_mask(part: Expr, text: str) -> bool:
        return part.op in ops.PREDICATES if isinstance(part, Call) else bool(re.search(r" [<>=!]=? ", text))

    def _hoist(self, statement: Statement, text: str, stem: str) -> str:
        hoisted = self.hoisted[statement]
        taken = {*re.findall(r"\w+", "\n".join(self.lines.values())), *hoisted.values()}
        return hoisted.setdefault(
            text, next(name for name in (stem, *(f"{stem}_{n}" for n in range(2, 999))) if name not in taken)
        )

    def _render(self, statement: Statement, node: ast.expr) -> Printed:
        return self.texts.get(node) or (self._spliced(statement, node, *statement.span(node)), _binding(node))

    def _spliced(self, statement: Statement, parent: ast.AST, start: int, end: int) -> str:
        pieces = []
        for node, owner in sorted(self._changed_under(parent), key=lambda pair: statement.span(pair[0])):
            left, right = statement.span(node)
            text, binds = self.texts[node]
            enclosed = statement.text[left - 1 : left] == "(" and statement.text[right : right + 1] == ")"
            needs = (
                isinstance(owner, ast.BinOp | ast.UnaryOp | ast.Attribute | ast.Subscript | ast.Compare)
                and binds < ATOM
                and not enclosed
            )
            if enclosed and binds == ATOM and isinstance(owner, ast.BinOp):  # the user's own brackets are now needless
                left, right = left - 1, right + 1
            pieces += [statement.text[start:left], f"({text})" if needs else text]
            start = right
        return "".join([*pieces, statement.text[start:end]])

    def _changed_under(self, parent: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.expr) and child in self.texts:
                yield child, parent
            else:
                yield from self._changed_under(child)


def _parts(node: ast.expr) -> tuple[str, list[ast.expr], dict[str, ast.expr]]:
    return called(node) or ("", [], {})


def _name_with_its_type(node: ast.expr) -> str | None:
    """The one variable in an expression that only indexes it, reduces it, or combines it with numbers."""
    inner = list(ast.walk(node))
    names = {each.id for each in inner if isinstance(each, ast.Name)}
    methods = {each.attr for each in inner if isinstance(each, ast.Attribute)}
    return (
        names.pop()
        if len(names) == 1 and methods <= {"sum", "mean", "abs", "transpose", "view"} and "self" not in names
        else None
    )


def _is_cast(node: ast.expr) -> bool:
    return _parts(node)[0] in ("to", "float", "half", "double", "type_as", "contiguous", "clone")


def _has_number_first(operands: list[ast.expr]) -> bool:
    return bool(operands) and isinstance(operands[0], ast.Constant)


def _without_casts(part: Expr) -> Expr | None:
    if isinstance(part, Call) and part.op in ops.TRANSPARENT:
        return transform(part.args[0], _without_casts)
    return None


def _repeated(expr: Expr) -> list[Expr]:
    """The parts that would be written more than once, the innermost first."""
    uses, order = Counter[Expr](), []

    def visit(part: Expr) -> None:
        uses[part] += 1
        if uses[part] == 1:
            for arg in part.args if isinstance(part, Call) else ():
                visit(arg)
            order.append(part)

    visit(expr)
    return [part for part in order if uses[part] > 1 and not isinstance(part, Const)]


def _binding(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return {ast.Add: 4, ast.Sub: 4, ast.Mult: 5, ast.Div: 5, ast.MatMult: 5, ast.Pow: 7}.get(type(node.op), 0)
    if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
        return 6
    return ATOM if isinstance(node, ast.Name | ast.Call | ast.Attribute | ast.Subscript | ast.Constant) else 0


def _text(statement: Statement, node: ast.expr) -> Printed:
    text = statement.source(node)
    return ast.unparse(node) if "\n" in text else text, _binding(node)


def _atom(printed: Printed) -> str:
    return printed[0] if printed[1] == ATOM else f"({printed[0]})"
