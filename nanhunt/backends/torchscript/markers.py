"""Nodes through which a running TorchScript graph tells Python its values."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from nanhunt.backends.torchscript.ir import Value

# Given a site's position and its operands before it runs, and LEAVING and its results after.
listener: ContextVar[Callable[[int, tuple[Any, ...]], None]] = ContextVar("listener")
LEAVING = -1


def insert(script: Any, position: Value, values: Sequence[Value]) -> None:
    """In as few nodes as may be, since the JIT holds five copies of a graph that it runs."""
    if len(values) == 1:
        script.insertGraph(_scripted(_marker_of_one).graph, [position, *values])
        return
    packed = script.insertNode(script.create("prim::TupleConstruct", values)).output()
    packed.setType(torch.TupleType([value.type() for value in values]))
    script.insertGraph(_scripted(_marker).graph, [position, packed])


@torch.jit.ignore
def _tell(position: int, values: Any) -> None:
    listener.get()(position, values)


@torch.jit.ignore
def _tell_one(position: int, value: Any) -> None:
    listener.get()(position, (value,))


def _marker(position: int, values: Any) -> None:
    _tell(position, values)


def _marker_of_one(position: int, value: Any) -> None:
    _tell_one(position, value)


_scripted = cache(torch.jit.script)
