"""Write down a run as ATen ops.

The backward pass is one entry, since autograd can derive it again from the forward ops. Only a custom Function's
backward is written out, as the body of the op that stands for the Function.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointFunction

from nanhunt.capture import aten, intercept
from nanhunt.capture.format import BACKWARD, FUNCTION, GRAD, LEAF, RAISED, UPDATE, Body, Op, Role
from nanhunt.capture.health import count_non_finite
from nanhunt.capture.intercept import Line, unrecorded
from nanhunt.capture.ledger import Ledger
from nanhunt.capture.memory import RawMemory, Undo
from nanhunt.capture.nesting import substitute, tensors_in
from nanhunt.capture.state import Trainee, weights_of
from nanhunt.capture.trees import Ref, refs_in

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


class Recorder(TorchDispatchMode):
    """When `recording` ends, every tensor that was there before holds its values and its gradient again."""

    def __init__(self, trainee: Trainee, ledger: Ledger) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.notes: set[str] = set()
        self.line: Line | None = None  # for ops under which the stack holds no line of the user's
        self.failed = False  # a loss or a gradient was not finite
        self.find_nan = False
        self.last_nan: tuple[int, Ref] | None = None  # the latest operand that held a NaN, after so many ops
        self._trainee, self._ledger = trainee, ledger
        self._paths = {module: path or None for path, module in trainee.root.named_modules()}
        self._modules: list[str | None] = [None]
        self._into: list[Op] | None = self.ops  # None while autograd runs
        self._checkpoints = 0
        self._custom_function: str | None = None  # the one whose forward is running
        self._leaves: dict[torch.Tensor, torch.Tensor | None] = {}  # with the gradient that each had
        self._functions: dict[Any, Op] = {}  # by autograd node, until the backward is recorded
        self._allocations: dict[int, Op] = {}
        self._undo, self._raw = Undo(), RawMemory()
        self._boundary: FrameType | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `recording` switches it off

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._boundary = sys._getframe(2)
        for weight in self._trainee.weights().values():
            self._take_leaf(weight)
        try:
            with ExitStack() as attached:
                attached.enter_context(intercept.uncompiled())
                attached.enter_context(intercept.around_modules(self._module))
                attached.enter_context(intercept.around_functions(self._function))
                attached.enter_context(intercept.around_function_backwards(self._function_backward))
                attached.enter_context(intercept.around_autograd(self._autograd))
                for optimizer in self._trainee.optimizers:
                    attached.enter_context(intercept.around(optimizer, "step", partial(self._update, optimizer)))
                attached.enter_context(self)
                yield
        finally:
            self._undo.apply()
            for leaf, gradient in self._leaves.items():
                leaf.grad = gradient
            self._functions.clear()
            self._boundary = None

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
        if name == "_local_scalar_dense":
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

    def _module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._modules.append(self._paths.get(module, self._modules[-1]))
        try:
            return call(module, *args, **kwargs)
        finally:
            self._modules.pop()

    def _function(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._into is not self.ops or self._custom_function:
            return apply(*args, **kwargs)
        inputs = self.refer([each if isinstance(each, torch.Tensor) else None for each in args])
        # A reentrant checkpoint's forward runs without gradients only to save memory.
        is_checkpoint = function is CheckpointFunction and torch.is_grad_enabled()
        self._checkpoints += is_checkpoint
        self._custom_function = None if is_checkpoint else function.__name__
        try:
            result = apply(*args, **kwargs)
        finally:
            self._checkpoints -= is_checkpoint
            self._custom_function = None
        outputs = [
            each if isinstance(each, torch.Tensor) else None
            for each in (result if isinstance(result, tuple) else [result])
        ]
        nodes = [each.grad_fn for each in outputs if each is not None and each.grad_fn is not None]
        if not is_checkpoint and (nodes or self._checkpoints):
            op = self._emit(FUNCTION, [inputs, outputs, []], results=outputs, label=function.__name__)
            if nodes:
                self._functions[nodes[0]] = op
            else:
                self.notes.add(f"The backward of {function.__name__}, inside a reentrant checkpoint, is not recorded.")
        return result

    def _function_backward(self, backward: Callable[..., Any], node: Any, *cotangents: Any) -> Any:
        if self._into is not None or (op := self._functions.pop(node, None)) is None:
            return backward(node, *cotangents)
        with unrecorded():  # autograd may hand the same tensor to several nodes, or to one twice
            cotangents = tuple(each if each is None else each.clone() for each in cotangents)
        body = Body(parameters=[None if each is None else self._ledger.bind(each) for each in cotangents])
        self._modules.append(op.module)
        with self._writing_into(body.ops):
            gradients = backward(node, *cotangents)
            body.results = self.refer(list(gradients) if isinstance(gradients, tuple) else [gradients])
        self._modules.pop()
        _close(op, body)
        return gradients

    def _autograd(self, run: Callable[..., Any], outputs: Any, cotangents: Any, *args: Any, **kwargs: Any) -> Any:
        if self._into is not self.ops:
            return run(outputs, cotangents, *args, **kwargs)
        _, create_graph, inputs = args[:3]
        with unrecorded():
            given = [None if each is None or (each.numel() == 1 and each == 1) else each for each in cotangents]
        roots = self.refer([list(outputs), given])
        if not kwargs["accumulate_grad"]:
            op = self._emit(GRAD, [*roots, list(inputs)], {"create_graph": create_graph})
            self.ops.pop()
            with self._writing_into(None):
                gradients = run(outputs, cotangents, *args, **kwargs)
            op.results = [None if each is None else self._ledger.bind(each) for each in gradients]
            self.ops.append(op)
            return gradients
        earlier = {leaf: leaf.grad for leaf in self._leaves}
        for leaf in earlier:
            leaf.grad = None
        op = self._emit(BACKWARD, [*roots, []])
        with self._writing_into(None):
            run(outputs, cotangents, *args, **kwargs)
            gradients = {leaf: leaf.grad for leaf in earlier if leaf.grad is not None}
            op.seen = [float(each.detach().sum(dtype=torch.float32)) for each in outputs]
            weight_gradients = [each for leaf, each in gradients.items() if isinstance(leaf, nn.Parameter)]
            self.failed |= any(map(count_non_finite, [*outputs, *weight_gradients]))
        op.args[2] = self.refer(list(gradients))
        op.results = [self._ledger.bind(each) for each in gradients.values()]
        with torch.no_grad():
            for leaf, gradient in earlier.items():
                if gradient is not None:
                    leaf.grad = gradient.add_(gradients[leaf]) if leaf in gradients else gradient
        return None

    def _update(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
        index = self._trainee.optimizers.index(optimizer)
        op = self._emit(UPDATE, [weights, [weight.grad for weight in weights], []], {"optimizer": index})
        body = Body()
        with self._writing_into(body.ops):
            result = step(*args, **kwargs)
        _close(op, body)
        return result


def _close(op: Op, body: Body) -> None:
    """Hand the body, as further parameters, the tensors from outside that it uses."""
    own = {*body.parameters, *(key for inner in body.ops for key in inner.results)}
    used = dict.fromkeys([*(key for inner in body.ops for key in inner.operands), *refs_in(body.results)])
    free = [key for key in used if key not in own]
    body.parameters += free
    op.args[-1], op.body = [Ref(key) for key in free], body
