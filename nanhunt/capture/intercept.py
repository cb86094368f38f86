"""Stand between the user's code and torch for the length of one step, and leave no trace afterwards.

The capture's uses of torch's private hooks are all here.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes

from nanhunt.backends.sources import is_library

Line = tuple[str, int]
Around = Callable[..., Any]  # called with the original, then the original's arguments
unrecorded = _disable_current_modes
_is_library = functools.cache(is_library)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    had = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had:
            setattr(owner, name, had[name])
        else:
            delattr(owner, name)


def around(owner: Any, name: str, wrapper: Around) -> AbstractContextManager[None]:
    original = getattr(owner, name)

    @functools.wraps(original)  # GradScaler reads the signature of a step, and schedulers mark it
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return _replaced(owner, name, wrapped)


def around_modules(wrapper: Around) -> AbstractContextManager[None]:
    """wrapper(call, module, *args, **kwargs). Unlike a hook, it sees the keywords and the exceptions."""
    return around(torch.nn.Module, "__call__", wrapper)


def around_functions(wrapper: Around) -> AbstractContextManager[None]:
    """wrapper(apply, function_class, *args). It sits below Function.apply, which people bind at import."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(super(_SingleLevelFunction, function).apply, function, *args, **kwargs)

    return _replaced(_SingleLevelFunction, "apply", classmethod(apply))


def around_function_backwards(wrapper: Around) -> AbstractContextManager[None]:
    """wrapper(backward, context, *cotangents)"""
    return around(BackwardCFunction, "apply", wrapper)


def around_autograd(wrapper: Around) -> AbstractContextManager[None]:
    """wrapper(run, outputs, cotangents, retain_graph, create_graph, inputs, ..., accumulate_grad=)

    backward() and autograd.grad() both end here, wherever they were called.
    """
    return around(torch.autograd, "_engine_run_backward", wrapper)


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled kernels show no ops. Importing the compiler only to switch it off would take seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def scaler_switched_off(scaler: torch.amp.GradScaler) -> AbstractContextManager[None]:
    return _replaced(scaler, "_enabled", False)


def current_scale(scaler: torch.amp.GradScaler) -> torch.Tensor:
    """get_scale() without its wait for the device."""
    return torch.tensor(scaler.get_scale()) if scaler._scale is None else scaler._scale.clone()


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name != "READY"


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """Let the scaler begin a new step, though the last one never reached update()."""
    scaler._per_optimizer_states.clear()


@contextmanager
def function_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Like `with mode`, but it may end while modes that were entered after it go on."""
    _push_mode(mode)
    try:
        yield
    finally:
        stack = _get_current_function_mode_stack()
        for _ in stack:
            _pop_mode()
        for other in stack:
            if other is not mode:
                _push_mode(other)


def users_line(boundary: FrameType | None = None) -> Line | None:
    """The innermost line on the stack, above `boundary`, that is not a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        if not _is_library(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
