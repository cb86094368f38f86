"""A log of the calls in a `with` block, from which the block can be run again.

Only the outermost calls are logged: a model, a custom Function or an optimizer's step is one entry, and runs with
nothing attached. The log keeps none of the step's own tensors alive.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from nanhunt.capture import intercept
from nanhunt.capture.intercept import Line
from nanhunt.capture.nesting import substitute, tensors_in
from nanhunt.capture.state import RandomState

_UNINITIALISED = {torch.empty, torch.empty_like, torch.Tensor.new_empty}


@dataclass(frozen=True, slots=True)
class _Slot:
    """A tensor or generator among a call's arguments."""

    index: int | None = None  # of the result of an earlier call
    outside: Any = None  # or something from before the block


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    arguments: Any
    line: Line | None
    grad_enabled: bool
    default_dtype: torch.dtype
    autocast: dict[str, torch.dtype | None]
    results: range = range(0)
    is_update: bool = False


class CallLog(TorchFunctionMode):
    def __init__(self, see_through: nn.Module | None = None) -> None:
        """`see_through` is a module whose forward a framework has pointed at the whole training step."""
        self.calls: list[Call] = []
        self.parallel: dict[DistributedDataParallel, bool] = {}  # whether its last call averages the gradients
        self._see_through = see_through
        self._slots: dict[int, tuple[weakref.ref[torch.Tensor], _Slot]] = {}
        self._count = 0
        self._owner = os.getpid(), threading.get_ident()  # a loader may start its workers inside the block
        self._attached: ExitStack | None = None
        self._in_call = False
        accelerator = torch.accelerator.current_accelerator()
        self._devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]

    def stand_in(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        """Run again with `copy` wherever the block used `tensor`."""
        self._slots[id(tensor)] = weakref.ref(tensor), _Slot(outside=copy)

    @property
    def is_listening(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return self._attached is not None and not self._in_call and (os.getpid(), threading.get_ident()) == self._owner

    def listen(self, on: bool) -> None:
        if on and self._attached is None:
            self._attached = ExitStack()
            self._attached.enter_context(intercept.function_mode(self))
            self._attached.enter_context(intercept.around_modules(self._module))
            self._attached.enter_context(intercept.around_functions(self._function))
        elif not on and self._attached is not None:
            self._attached.close()
            self._attached = None

    @contextmanager
    def listening(self, on: bool) -> Iterator[None]:
        was_on = self._attached is not None
        self.listen(on)
        try:
            yield
        finally:
            self.listen(was_on)

    @contextmanager
    def muted(self) -> Iterator[None]:
        if self.is_listening:
            with self.listening(False):
                yield
        else:
            yield

    def whole(self, run: Callable[..., Any], again: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `run` unobserved, and log that `again` does the same."""
        if not self.is_listening:
            return run(*args, **kwargs)
        with self.listening(False):
            return self._log(run, again, args, kwargs)

    def add_update(self, again: Callable[[], Any]) -> None:
        self.calls.append(self._describe(again, (), {}))
        self.calls[-1].is_update = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Only some ranks run the block again, so a collective would wait for ever.
        if not self.is_listening or (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            return func(*args, **kwargs)
        self._in_call = True
        try:
            result = self._log(func, func, args, kwargs)
        finally:
            self._in_call = False
        if func in _UNINITIALISED:
            self.calls[-1].function = partial(_with_contents, func, result.detach().clone())
        elif result is not None and not self.calls[-1].results and func is not torch.Tensor.__bool__:
            self.calls.pop()  # it only asked for a shape, a number or a text
        return result

    def _module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, DistributedDataParallel):
            self.parallel[module] = module.require_backward_grad_sync
        elif self.is_listening and module is not self._see_through:
            with self.listening(False):
                again = partial(_call_module, module, module.training, RandomState.now())
                return self._log(module, again, args, kwargs)
        return call(module, *args, **kwargs)

    def _function(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.whole(apply, function.apply, *args, **kwargs)

    def _log(self, run: Callable[..., Any], again: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = self._describe(again, args, kwargs)
        self.calls.append(call)  # first, so that a call that raises is run again too
        result = run(*args, **kwargs)
        first = self._count
        for tensor in tensors_in(result):
            self._slots[id(tensor)] = weakref.ref(tensor), _Slot(self._count)
            self._count += 1
        call.results = range(first, self._count)
        return result

    def _describe(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        autocast = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in self._devices
        }
        arguments = [substitute(each, (torch.Tensor, torch.Generator), self._slot) for each in (args, kwargs)]
        line = intercept.users_line()
        return Call(function, arguments, line, torch.is_grad_enabled(), torch.get_default_dtype(), autocast)

    def _slot(self, value: Any) -> _Slot:
        if isinstance(value, torch.Generator):
            return _Slot(outside=value.clone_state())
        known = self._slots.get(id(value))
        return known[1] if known and known[0]() is value else _Slot(outside=value)


class _Absent(Exception):
    """An operand does not exist this time, as a gradient left over from the step before."""


class Replay:
    """Runs logged calls in order, each on the results that the earlier ones give this time."""

    def __init__(self) -> None:
        self._results: dict[int, torch.Tensor] = {}
        self._cut_off: dict[torch.Tensor, torch.Tensor] = {}

    def run(self, call: Call) -> None:
        try:
            args, kwargs = (substitute(each, _Slot, self._value) for each in call.arguments)
        except _Absent:
            return
        with ExitStack() as settings:
            settings.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(call.default_dtype)
            settings.enter_context(torch.set_grad_enabled(call.grad_enabled))
            for device, dtype in call.autocast.items():
                settings.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
            result = call.function(*args, **kwargs)
        self._results.update(zip(call.results, tensors_in(result), strict=False))

    def _value(self, slot: _Slot) -> Any:
        if slot.index is not None:
            if slot.index not in self._results:
                raise _Absent
            return self._results[slot.index]
        if isinstance(slot.outside, torch.Generator):
            return slot.outside.clone_state()
        if slot.outside.is_leaf:
            return slot.outside
        # It was computed before the block, and the first backward pass has freed its graph.
        if slot.outside not in self._cut_off:
            self._cut_off[slot.outside] = slot.outside.detach().requires_grad_()
        return self._cut_off[slot.outside]


def _call_module(module: nn.Module, training: bool, random: RandomState, /, *args: Any, **kwargs: Any) -> Any:
    with intercept.unrecorded():
        random.restore()
    modes = [(each, each.training) for each in module.modules()]
    if module.training != training:
        module.train(training)
    try:
        return module(*args, **kwargs)
    finally:
        for each, mode in modes:
            each.training = mode


def _with_contents(allocate: Callable[..., Any], contents: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    tensor = allocate(*args, **kwargs)
    with intercept.unrecorded():
        tensor.data.copy_(contents)
    return tensor
