"""Dispatch modes that change how single kernels compute: half precision on a CPU, the shadow run, a second device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanhunt import dtypes
from nanhunt.backends.pytorch.arrays import dtype_name, to_array, torch_dtype
from nanhunt.backends.pytorch.tracer import Tracer
from nanhunt.distance import beyond_rounding, disagreement
from nanhunt.trace import Mismatch

Op = torch._ops.OpOverload
_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "convolution_backward"})
_DRAWS = frozenset({"bernoulli_", "normal_", "uniform_", "exponential_", "rand_like", "randn_like", "rand", "randn"})
# Sound kernels may differ on these: in signs, in the order of ties, or because the result is raw memory.
_NOT_UNIQUE = ("empty", "svd", "eig", "qr", "lu", "lstsq", "resize", "set_")


def _convert(values: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_aggregate(values, lambda value: change(value) if isinstance(value, torch.Tensor) else value)


def _name(op: Op) -> str:
    return str(op._opname)


class KernelMode(TorchDispatchMode):
    error: Exception | None = None  # TorchScript loses the message of one that passes through a mode

    def call(self, func: Op, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.call(func, args, kwargs or {})
        except Exception as error:
            self.error = error
            raise

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the default costs the import of torch._dynamo


class HalfOnCpu(KernelMode):
    """Computes half-precision products in float32 and rounds the result, as tensor cores do.

    The CPU's own kernels for them are up to a hundred times slower, and some other ops have none.
    """

    def call(self, func: Op, args: Any, kwargs: Any) -> Any:
        if _name(func) not in _PRODUCTS:
            try:
                return func(*args, **kwargs)
            except NotImplementedError:
                if func._schema.is_mutable:
                    raise
        found = {arg.dtype for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()}
        if len(found) != 1 or (half := found.pop()) not in _HALVES:
            return func(*args, **kwargs)
        result = func(*_convert(args, lambda each: each.float() if each.dtype == half else each), **kwargs)
        return _convert(result, lambda each: each.to(half) if each.dtype == torch.float32 else each)


class Shadow(KernelMode):
    """Keeps every value wide, whatever types the graph has baked in."""

    def __init__(self, narrow: str) -> None:
        super().__init__()
        self.narrow, self.wide = torch_dtype(narrow), torch_dtype(dtypes.WIDER[narrow])
        self.replaced = {torch_dtype(name) for name in dtypes.FLOATS if dtypes.is_narrower(name, dtypes.WIDER[narrow])}

    def call(self, func: Op, args: Any, kwargs: Any) -> Any:
        if _name(func) in _DRAWS:
            return self._draw(func, args, kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return func(args[0], *map_aggregate(args[1:], self._widen), **kwargs)
        if _name(func) in ("_softmax", "_log_softmax"):
            args = (*args[:2], False)  # half_to_float
        args, kwargs = map_aggregate((args, kwargs), self._widen)
        return map_aggregate(func(*args, **kwargs), self._widen)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.wide) if value.dtype in self.replaced else value
        return self.wide if isinstance(value, torch.dtype) and value in self.replaced else value

    def _draw(self, func: Op, args: Any, kwargs: Any) -> Any:
        """One seed gives other numbers in another type, so draw in the type that the real run had."""
        if not isinstance(args[0], torch.Tensor) or args[0].dtype != self.wide:
            return self._widen(func(*args, **kwargs))
        drawn = func(torch.empty_like(args[0], dtype=self.narrow), *args[1:], **kwargs)
        return args[0].copy_(drawn) if func._schema.is_mutable else self._widen(drawn)


def run_on_cpu(func: Op, args: Any, kwargs: Any) -> Any:
    """The second executor. Its operands are already copies on the CPU."""
    with HalfOnCpu():
        return func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


class SecondDevice(KernelMode):
    """Runs each kernel again on the CPU, with the same operands, until one differs beyond rounding."""

    def __init__(self) -> None:
        super().__init__()
        self.tracer: Tracer | None = None
        self.mismatch: Mismatch | None = None
        self.skipped: set[str] = set()

    def call(self, func: Op, args: Any, kwargs: Any) -> Any:
        random = torch.Tag.nondeterministic_seeded in func.tags
        if self.mismatch or func.is_view or random or any(part in _name(func) for part in _NOT_UNIQUE):
            return func(*args, **kwargs)
        copies = _convert((args, kwargs), lambda each: each.to("cpu", copy=True))
        result = func(*args, **kwargs)
        first = next(iter(tree_leaves(result)), None)
        if isinstance(first, torch.Tensor) and first.is_floating_point():
            try:
                self._compare(func, first, *copies)
            except (NotImplementedError, RuntimeError):
                self.skipped.add(_name(func))
        return result

    def _compare(self, func: Op, first: torch.Tensor, args: Any, kwargs: Any) -> None:
        exact_args = _convert(
            args, lambda each: each.to(torch.float64, copy=True) if each.is_floating_point() else each
        )
        second = to_array(tree_leaves(run_on_cpu(func, args, kwargs))[0])
        error = disagreement(to_array(first), second)
        if error <= beyond_rounding(dtype_name(first.dtype)):
            return
        if error < float("inf"):
            # A sum that cancels is off on every device. Then each is about as far from the truth as from the other.
            exact = to_array(tree_leaves(func(*exact_args, **kwargs))[0])
            errors = disagreement(to_array(first), exact), disagreement(second, exact)
            if 10 * min(errors) > error:
                return
        assert self.tracer is not None
        node = torch._C._current_autograd_node()
        if event := self.tracer.forward_event(node) if node else self.tracer.current:
            direction = "backward" if node else "forward"
            self.mismatch = Mismatch(event.site, direction, error, "the CPU", f"in the kernel {func}")  # type: ignore[arg-type]
