"""Apply edits to a graph. The result is a new graph, which any backend can run or save."""

from collections.abc import Iterable

from nanhunt import dtypes
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.draft import Draft
from nanhunt.graph.edits import Edit, EditError, Replace, SetOperand, SetTensor, Widen
from nanhunt.graph.expr import Const, Expr, Ref, walk
from nanhunt.graph.model import LOSS, Graph, Site


def edited(graph: Graph, edits: Iterable[Edit]) -> Graph:
    draft = Draft(graph)
    for edit in edits:
        match edit:
            case Replace():
                _replace(draft, edit)
            case SetOperand():
                _set_operand(draft, edit)
            case Widen():
                _Widening(draft, edit).apply()
            case SetTensor():
                draft.tensors[edit.name] = edit.array
    return draft.finish()


def _replace(draft: Draft, edit: Replace) -> None:
    draft.make_functional(edit.site)
    for part in walk(edit.expr):
        if isinstance(part, Ref):  # an in-place op on the way to the site would change what the expression reads
            for writer in draft.writers(part.value):
                draft.make_functional(writer.id)
    site = draft.site(edit.site)
    value = site.outputs[0]
    users = draft.users(value)
    result = draft.insert(edit.expr, site, after=True)
    if (wanted := draft.dtypes.get(value)) in dtypes.FLOATS and draft.dtype(result) != wanted:
        # Where it can, the result follows the type of an operand, so that the model still survives `.half()`.
        like = next((part for part in walk(edit.expr) if draft.dtype(part) == wanted), None)
        back = ops.cast_like(result, like) if like else ops.cast(result, dtypes.DType(wanted))
        result = draft.insert(back, site, after=True)
    draft.supersede(value, result, users)


def _set_operand(draft: Draft, edit: SetOperand) -> None:
    site_id, name = _output_slot(draft) if (edit.site, edit.name) == (LOSS, "self") else (edit.site, edit.name)
    if name == next(iter(draft.site(site_id).operands)):
        draft.make_functional(site_id)
    draft.set_operand(site_id, name, draft.insert(edit.expr, draft.site(site_id)))


def _output_slot(draft: Draft) -> tuple[str, str]:
    if draft.graph.first_output is None:
        raise EditError("the model's first output could not be found in its graph")
    return draft.graph.first_output


class _Widening:
    def __init__(self, draft: Draft, edit: Widen) -> None:
        self.draft, self.edit = draft, edit
        self.wide = dtypes.DType(edit.dtype)
        # For each value of the region, the narrow values that it was computed from. Casting back to the type of one
        # of those, and not to a fixed type, leaves a model that also runs in the precision in which it was saved.
        self.origins: dict[str, dict[str, Expr]] = {}
        self.cast_up: dict[tuple[Expr, str], Expr] = {}  # by value and scope

    def apply(self) -> None:
        draft = self.draft
        order = sorted(self.edit.sites - {LOSS}, key=lambda each: draft.graph.position.get(each, 0))
        for site_id in order:
            draft.make_functional(site_id)
        for site_id in order:
            self._enter(draft.site(site_id))
        slot = _output_slot(draft) if LOSS in self.edit.sites else None
        if slot:
            self._cast_up(draft.site(slot[0]), slot[1])
        for site_id in order:
            for value in draft.site(site_id).outputs:
                self._leave(draft.site(site_id), value, slot)

    def _enter(self, site: Site) -> None:
        origins: dict[str, Expr] = {}
        narrow_result = any(self._is_narrow(Ref(value)) for value in site.outputs)
        for name, operand in site.operands.items():
            known = self.draft.graph.resolve(operand)
            if isinstance(operand, Ref) and operand.value in self.origins:
                origins = self.origins[operand.value] | origins
            elif self._is_narrow(operand):
                origins.setdefault(str(self.draft.dtype(operand)), operand)
                self._cast_up(site, name)
            elif narrow_result and _is_type_operand(name, known):
                self.draft.set_operand(site.id, name, Const(self.wide))
        self.origins |= {value: origins for value in site.outputs if self._is_narrow(Ref(value))}

    def _cast_up(self, site: Site, name: str) -> None:
        operand = site.operands[name]
        if self._is_narrow(operand) and not (isinstance(operand, Ref) and operand.value in self.origins):
            if (operand, site.scope) not in self.cast_up:
                self.cast_up[operand, site.scope] = self.draft.insert(ops.cast(operand, self.wide), site)
            self.draft.set_operand(site.id, name, self.cast_up[operand, site.scope])

    def _leave(self, site: Site, value: str, slot: tuple[str, str] | None) -> None:
        if value not in self.origins:
            return
        draft, narrow, origins = self.draft, self.draft.dtypes[value], self.origins[value]
        draft.dtypes[value] = self.edit.dtype
        stays_wide = value in self.edit.wide_outputs
        outside = [
            user
            for user in draft.users(value)
            if user.id not in self.edit.sites
            and not (user.returns and stays_wide)
            and not (slot and slot[0] == user.id and user.operands[slot[1]] == Ref(value))
        ]
        if not outside:
            return
        like = origins.get(narrow) or (next(iter(origins.values()), None) if self.edit.autocast else None)
        fixed = dtypes.DType("float32" if self.edit.autocast else narrow)
        back = ops.cast_like(Ref(value), like) if like else ops.cast(Ref(value), fixed)
        draft.redirect(value, draft.insert(back, site, after=True), outside)

    def _is_narrow(self, operand: Expr) -> bool:
        return dtypes.is_narrower(self.draft.dtype(operand), self.edit.dtype)


def _is_type_operand(name: str, operand: Expr) -> bool:
    if isinstance(operand, Const):
        return isinstance(operand.value, dtypes.DType)
    return name == "dtype"  # read from another tensor at run time
