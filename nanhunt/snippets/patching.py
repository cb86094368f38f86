"""Carries a graph edit over to the user's own lines. It gives up wherever it is not sure."""

import ast
import re

from nanhunt import dtypes
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import Edit, Replace, SetOperand, Widen
from nanhunt.graph.expr import Call, Const, Expr, Ref, transform, walk
from nanhunt.graph.model import Graph, Site
from nanhunt.rules.matcher import instantiate
from nanhunt.rules.printing import Printed
from nanhunt.rules.rule import Rule
from nanhunt.snippets.lifting import keyword_value, lift
from nanhunt.snippets.locating import Locator, Unsure, is_direct, operand_node
from nanhunt.snippets.splicing import Patch, Splicer, original
from nanhunt.snippets.statements import SourceTerms, Statement, called

_MAX_WIDENED = 40
_CASTS = ("to", "float", "half", "double", "type_as", "contiguous", "clone")
_KEEP_THE_TYPE = frozenset({"sum", "mean", "abs", "transpose", "view"})


def patch(graph: Graph, edits: tuple[Edit, ...], rule: Rule, variant: object, dtype: str) -> Patch | None:
    patcher = _Patcher(graph, dtype)
    forms = [rule.forms[variant[0]]] if rule.forms and isinstance(variant, tuple) else []
    try:
        for edit in edits:
            match edit:
                case Replace() if patcher.is_first(edit.site, "result"):
                    patcher.replace(graph.by_id[edit.site], edit, forms)
                case SetOperand() if patcher.is_first(edit.site, edit.name):
                    patcher.set_operand(graph.by_id[edit.site], edit)
                case Widen():
                    patcher.widen(edit)
        return patcher.text.result()
    except Unsure:
        return None


class _Patcher:
    def __init__(self, graph: Graph, dtype: str) -> None:
        self.graph, self.dtype = graph, dtype
        self.source = Locator(graph)
        self.text = Splicer(self.source)
        self._done: set[object] = set()

    def is_first(self, site_id: str, part: str) -> bool:
        """False for the same line in another layer."""
        site = self.graph.by_id.get(site_id)
        if site is None or site.anchor:
            raise Unsure
        key = part, site.pattern, self.source.rank(site)
        first = key not in self._done
        self._done.add(key)
        return first

    def replace(self, site: Site, edit: Replace, forms: list[tuple[Expr, Expr]]) -> None:
        statement = self.source.statement(site)
        if (result := Ref(site.outputs[0])) not in set(walk(edit.expr)):
            before, after, _ = lift(self.graph, edit)
            self._rewrite(site, statement, [*forms, (transform(before, _without_casts), after)])
            return
        node = self.source.node(site)
        if site.kind in ops.UNINITIALISED:
            self.text.put(statement, node, re.sub(r"empty(?=(_like)?\()", "zeros", statement.source(node), count=1))
        else:
            known = {result: self.text.current(statement, node), **self._operands(site, node)}
            self.text.put_expr(statement, node, edit.expr, known)

    def set_operand(self, site: Site, edit: SetOperand) -> None:
        statement, node = self.source.statement(site), self.source.node(site)
        operand = operand_node(site, node, edit.name)
        if not isinstance(edit.expr, Const):
            if operand is None:
                raise Unsure
            self.text.put_expr(statement, operand, edit.expr, self._operands(site, node))
        elif operand is not None:
            self.text.put(statement, operand, keyword_value(edit.name, edit.expr))
        elif isinstance(node, ast.Call) and len(node.args) <= 4 and is_direct(site, node):
            opening = self.text.current(statement, node)[0].removesuffix(")").rstrip().removesuffix(",")
            comma = ", " if node.args or node.keywords else ""
            self.text.put(statement, node, f"{opening}{comma}{edit.name}={keyword_value(edit.name, edit.expr)})")
        else:
            raise Unsure

    def widen(self, edit: Widen) -> None:
        graph = self.graph
        sites = [site for site in graph.sites if site.id in edit.sites]
        if len(sites) != len(edit.sites) or len(sites) > _MAX_WIDENED or edit.dtype != "float32" or edit.autocast:
            raise Unsure
        inside = {value for site in sites for value in site.outputs}
        entries = dict.fromkeys(entry for site in sites for entry in self._entries(site, inside))
        for statement, operand in entries:
            self.text.call_method(statement, operand, "float()")
        exits = []
        for value in (each for site in sites for each in site.outputs if graph.dtypes.get(each) in dtypes.HALVES):
            readers = {user.id in edit.sites for user in graph.users.get(value, ())}
            if readers == {True, False}:
                raise Unsure  # one variable would have to be wide and narrow at once
            exits += [graph.producer[value]] if readers == {False} and value not in edit.wide_outputs else []
        like = next(((statement, name) for statement, node in entries if (name := _name_with_its_type(node))), None)
        for statement, node in dict.fromkeys(
            (self.source.statement(site), self.source.node(site, True)) for site in exits
        ):
            back = f"torch.{self.dtype}"
            if like and like[0] is statement:
                back = f"{like[1]}.dtype"
            elif like and self.source.same_block(like[0], statement):
                back = self.text.hoist(like[0], f"{like[1]}.dtype", "narrow_dtype")
            self.text.call_method(statement, node, f"to({back})")

    def _entries(self, site: Site, inside: set[str]) -> list[tuple[Statement, ast.expr]]:
        """The operands to cast. One wide operand is enough for an elementwise op, since PyTorch promotes the others."""
        statement, is_product = self.source.statement(site), site.kind in ops.PRODUCTS
        narrow = [
            name for name, value in site.refs if value not in inside and self.graph.dtypes.get(value) in dtypes.HALVES
        ]
        if not narrow or (not is_product and any(value in inside for _, value in site.refs)):
            return []
        node = self.source.node(site, whole_call=True)
        if is_direct(site, node):
            found = [operand_node(site, node, name) for name in (narrow if is_product else narrow[:1])]
        else:  # a module's or a function's first argument; a product's weights would be out of reach
            found = [None if is_product else next(iter((called(node) or ("", []))[1]), None)]
        if None in found:
            raise Unsure
        return [(statement, each) for each in found if each]

    def _rewrite(self, site: Site, statement: Statement, forms: list[tuple[Expr, Expr]]) -> None:
        """Matches the pattern again, this time against the source."""
        terms = SourceTerms(self.source.lines, statement)
        roots = [node for node in statement.expressions() if (parts := called(node)) and parts[0] not in _CASTS]
        for pattern, replacement in forms:
            bindings = {node: next(terms.match(pattern, terms.term(statement, node), {}), None) for node in roots}
            if not (matches := {node: bound for node, bound in bindings.items() if bound is not None}):
                continue
            node = next(iter(matches)) if len(matches) == 1 else self.source.node(site)
            if node in matches and (expr := instantiate(replacement, matches[node], self.dtype, terms)):
                refs = (ref for ref in walk(expr) if isinstance(ref, Ref))
                self.text.put_expr(statement, node, expr, {ref: original(*terms.nodes[ref.value]) for ref in refs})
                return
        raise Unsure

    def _operands(self, site: Site, node: ast.expr) -> dict[Expr, Printed]:
        nodes = {Ref(value): operand_node(site, node, name) for name, value in site.refs}
        return {ref: original(self.source.statement(site), each) for ref, each in nodes.items() if each is not None}


def _name_with_its_type(node: ast.expr) -> str | None:
    """The one variable in an expression that only indexes it, reduces it, or combines it with numbers."""
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    methods = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    return names.pop() if len(names) == 1 and methods <= _KEEP_THE_TYPE and "self" not in names else None


def _without_casts(part: Expr) -> Expr | None:
    if isinstance(part, Call) and part.op in ops.TRANSPARENT:
        return transform(part.args[0], _without_casts)
    return None
