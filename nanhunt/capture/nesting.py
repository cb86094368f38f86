"""Reach the values inside whatever people pass around: containers, dataclasses and plain objects."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

T = TypeVar("T")
MAX_DEPTH = 8
MAX_OBJECT_DEPTH = 4  # objects, unlike containers, often lead on to the whole program
_CLOSED = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, type, FunctionType, ModuleType)


def children(holder: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    """The keys and values one level down; none for a value that holds no data of the step's."""
    if depth >= MAX_DEPTH:
        return ()
    if isinstance(holder, list | tuple):
        return enumerate(holder)
    if isinstance(holder, Mapping):
        return holder.items()
    if depth >= MAX_OBJECT_DEPTH or isinstance(holder, _CLOSED):
        return ()
    return getattr(holder, "__dict__", {}).items()


def find(holder: Any, kind: type[T], path: tuple[str, ...] = ()) -> Iterator[tuple[str, T]]:
    """Each value of `kind` with its dotted path, in a fixed order."""
    if isinstance(holder, kind):
        yield ".".join(path), holder
    else:
        for key, child in children(holder, len(path)):
            yield from find(child, kind, (*path, str(key)))


def tensors_in(holder: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in find(holder, torch.Tensor)]


def substitute(holder: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any], depth: int = 0) -> Any:
    """`holder` with each value of `kind` changed. Only the holders of a changed value are copied."""
    if isinstance(holder, kind):
        return change(holder)
    changed = {}
    for key, child in children(holder, depth):
        if (new := substitute(child, kind, change, depth + 1)) is not child:
            changed[key] = new
    return _copy_with(holder, changed) if changed else holder


def _copy_with(holder: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(holder, list | tuple):
        items = [changed.get(index, item) for index, item in enumerate(holder)]
        return getattr(holder, "_make", type(holder))(items)
    if isinstance(holder, Mapping) and not isinstance(holder, MutableMapping):
        return {**holder, **changed}
    twin = copy.copy(holder)
    entries = twin if isinstance(twin, MutableMapping) else vars(twin)
    for key, value in changed.items():
        entries[key] = value
    return twin
