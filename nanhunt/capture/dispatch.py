"""Write down each ATen op that runs, with its module and the user's line."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from nanhunt.capture import aten, intercept
from nanhunt.capture.format import LEAF, RAISED, SCALAR_READ, Op, Role
from nanhunt.capture.intercept import Line, unrecorded
from nanhunt.capture.ledger import Ledger
from nanhunt.capture.memory import RawMemory, Undo
from nanhunt.capture.nesting import substitute, tensors_in
from nanhunt.capture.trees import Ref

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_DRAWS_WITHIN = (
    "attention",
    "rnn",
    "rrelu",
    "dropout",
    "gamma",
)  # these also compute, so they must run again


class CannotRecord(RuntimeError):
    pass


class OpRecorder(TorchDispatchMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.notes: set[str] = set()
        self.line: Line | None = None  # for ops under which the stack holds no line of the user's
        self.find_nan = False
        self.last_nan: tuple[int, Ref] | None = None  # the latest operand that held a NaN, after so many ops
        self._ledger = ledger
        self._modules: list[str | None] = [None]
        self._into: list[Op] | None = self.ops  # None while autograd runs
        self._checkpoints = 0
        self._custom_function: str | None = None  # the one whose forward is running
        self._leaves: dict[torch.Tensor, torch.Tensor | None] = {}  # with the gradient that each had
        self._allocations: dict[int, Op] = {}
        self._undo, self._raw = Undo(), RawMemory()
        self._boundary: FrameType | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the compiler is switched off while recording

    def refer(self, tree: Any) -> Any:
        with unrecorded():
            return substitute(tree, torch.Tensor, self._ref)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise CannotRecord("the model calls other ranks, as SyncBatchNorm and FSDP do")
        operands, targets = tensors_in([args, kwargs]), tensors_in(aten.written(func, args, kwargs))
        for target in targets:
            self._undo.before_write(target)
        if isinstance(kwargs.get("generator"), torch.Generator):
            self._undo.before_draw(kwargs["generator"])
        if self._into is None or func.namespace == "profiler":
            result = func(*args, **kwargs)
        elif torch.Tag.nondeterministic_seeded in func.tags and not any(w in func.name() for w in _DRAWS_WITHIN):
            result = self._draw(func, args, kwargs, targets)
        else:
            result = self._call(func, args, kwargs, operands)
        self._undo.made(tensors_in(result), operands)
        return result

    def _call(self, func: OpOverload, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> Any:
        name = func._schema.name.removeprefix("aten::")
        if name not in _ALLOCATIONS and not aten.is_view(func):
            self._keep_raw(self._raw.before_op(func, args, kwargs, operands))
        op = self._emit(func.name(), list(args), kwargs)
        if self.find_nan and self._into is self.ops and name not in _ALLOCATIONS:
            for operand in operands:
                if operand.layout == torch.strided and operand.isnan().any():
                    self.last_nan = len(self.ops), self._ref(operand)
        op.seen = RAISED
        result = func(*args, **kwargs)
        op.seen = None
        results = result if isinstance(result, list | tuple) else [result]
        is_new = [isinstance(each, torch.Tensor) and not any(each is old for old in operands) for each in results]
        if op.op == SCALAR_READ:
            op.seen = result
        elif name in _ALLOCATIONS and result.layout == torch.strided:
            # Unless its contents are read, it may as well hold zeros.
            op.op, op.args = "aten::zeros", [list(result.shape)]
            op.kwargs, op.results = {"dtype": result.dtype, "device": result.device}, [self._ledger.bind(result)]
            op.label = self._custom_function
            self._allocations[op.results[0]] = op  # type: ignore[index]
            self._raw.allocated(op.results[0], result)  # type: ignore[arg-type]
        elif name == "native_dropout" and args[2] is not False and 0 < args[1] < 1:
            op.op, op.args, op.results = (
                "aten::mul.Tensor",
                [op.args[0], self._constant(result[1])],
                [self._ledger.new_id()],
            )
            self._emit("aten::div.Scalar", [Ref(op.results[0]), 1 - args[1]], results=[result[0]])  # type: ignore[arg-type]
        else:
            if not operands and any(argument.name == "dtype" for argument in func._schema.arguments):
                op.kwargs = (op.kwargs or {}) | {"dtype": result.dtype}  # a replay has another default
            op.results = [self._ledger.bind(each) if new else None for each, new in zip(results, is_new, strict=True)]
        return result

    def _draw(self, func: OpOverload, args: Any, kwargs: Any, targets: list[torch.Tensor]) -> Any:
        """Random numbers are stored, since another device or dtype would draw others."""
        try:
            result = func(*args, **kwargs)
        except RuntimeError:  # over its operands, as multinomial does
            self._emit(func.name(), list(args), kwargs, seen=RAISED)
            raise
        for drawn in tensors_in(result):
            constant = self._constant(drawn, is_mask="bernoulli" in func.name() and drawn.is_floating_point())
            if targets:
                self._raw.overwritten(drawn)
                self._emit("aten::copy_", [drawn, constant])
            else:
                self._emit("aten::clone", [constant], results=[drawn])
        return result

    def _constant(self, tensor: torch.Tensor, is_mask: bool = False) -> Ref:
        copy = tensor.detach().to("cpu", torch.bool if is_mask else None, copy=True)
        return Ref(self._ledger.store(copy, "constant", "random", dtype=tensor.dtype))

    def _keep_raw(self, contents: dict[int, torch.Tensor]) -> None:
        for key, raw in contents.items():
            op = self._allocations[key]
            role: Role = "constant" if op.label else "uninitialised"
            if op.label:  # the usual way to hand a kernel its output
                self.notes.add(f"{op.label} seems to run a kernel from outside PyTorch. Its result is a fixed value.")
            stored = self._ledger.store(raw, role, f"empty_{key}")
            op.op, op.args, op.kwargs = "aten::clone", [Ref(stored)], None

    def _emit(self, name: str, args: list[Any], kwargs: Any = None, results: Any = (), **details: Any) -> Op:
        in_checkpoint = self._checkpoints and not self._custom_function
        op = Op(
            op=name,
            args=self.refer(args),
            kwargs=self.refer(kwargs) or None,
            no_grad=not (torch.is_grad_enabled() or in_checkpoint),
            module=self._modules[-1],
            source=self._ledger.line(intercept.users_line(self._boundary) or self.line),
            **details,
        )
        op.results = [None if each is None else self._ledger.bind(each) for each in results]
        assert self._into is not None
        self._into.append(op)
        return op

    def _ref(self, tensor: torch.Tensor) -> Ref:
        ledger = self._ledger
        is_leaf = tensor.requires_grad and tensor.is_leaf and self._into is self.ops
        if (key := ledger.id_of(tensor)) is None:
            if (same := ledger.id_at_same_place(tensor)) is None:
                is_weight = is_leaf and isinstance(tensor, nn.Parameter)
                key = ledger.adopt(tensor, "weight" if is_weight else "constant", f"tensor_{len(ledger.entries)}")
                if is_weight:
                    self._take_leaf(tensor)
            elif tensor.requires_grad or self._into is not self.ops:
                key = ledger.bind(tensor, same)
            else:
                key = self._emit("aten::detach", [Ref(same)], results=[tensor]).results[0]
        assert key is not None
        # A view made under no_grad looks like a leaf too.
        if is_leaf and tensor not in self._leaves and (torch.is_grad_enabled() or not tensor._is_view()):
            self._take_leaf(tensor)
            key = self._emit(LEAF, [Ref(key)], results=[tensor]).results[0]
        return Ref(key)  # type: ignore[arg-type]

    def _take_leaf(self, leaf: torch.Tensor) -> None:
        self._leaves[leaf], leaf.grad = leaf.grad, None

    @contextmanager
    def _writing_into(self, ops: list[Op] | None) -> Iterator[None]:
        outer, self._into = self._into, ops
        try:
            yield
        finally:
            self._into = outer
