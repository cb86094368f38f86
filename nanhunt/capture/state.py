"""What is being trained, and snapshots of it."""

import copy
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from nanhunt.capture.nesting import tensors_in
from nanhunt.errors import BadInput

Models = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]
Optimizers = Optimizer | Iterable[Optimizer]
_WRAPPED_AS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


class Trainee:
    """The user's models and optimizers. Several models are named by their index or key: '1.head.weight'."""

    def __init__(self, models: Models, optimizers: Optimizers | None) -> None:
        self.root: nn.Module
        if isinstance(models, Mapping):
            self.root = nn.ModuleDict({name: _bare_model(model) for name, model in models.items()})
        elif isinstance(models, list | tuple):
            self.root = nn.ModuleList(map(_bare_model, models))
        else:
            self.root = _bare_model(models)
        listed = optimizers if isinstance(optimizers, list | tuple) else [] if optimizers is None else [optimizers]
        self.optimizers = [_bare_optimizer(optimizer) for optimizer in listed]

    def weights(self) -> dict[str, torch.Tensor]:
        """The models' parameters, then any others that an optimizer updates."""
        weights: dict[str, torch.Tensor] = dict(self.root.named_parameters())
        named = set(map(id, weights.values()))
        for index, optimizer in enumerate(self.optimizers):
            for position, weight in enumerate(weights_of(optimizer)):
                if id(weight) not in named:
                    weights[f"optimizer{index}.{position}"] = weight
        return _initialised(weights)

    def buffers(self) -> dict[str, torch.Tensor]:
        return _initialised(dict(self.root.named_buffers()))


def _initialised(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [dict(group) for group in optimizer.param_groups]


def apply_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=False):
        group.update(values)


def _bare_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise BadInput(f"The model is a {type(model).__name__}.", "Pass an nn.Module, or a list or dict of them.")
    inner = _WRAPPED_AS.get(type(model).__name__)
    return model if inner is None else _bare_model(getattr(model, inner))


def _bare_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise BadInput(f"The optimizer is a {type(optimizer).__name__}.", "Pass a torch optimizer, or a list of them.")
    # Lightning and Accelerate wrap the user's optimizer.
    inner = getattr(optimizer, "optimizer", None)
    is_framework = type(optimizer).__name__.startswith(("Lightning", "Accelerated"))
    return _bare_optimizer(inner) if is_framework and inner is not None else optimizer


@dataclass(frozen=True)
class RandomState:
    cpu: torch.Tensor
    cuda: torch.Tensor | None
    numpy: Any
    python: Any

    @classmethod
    def now(cls) -> Self:
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.get_rng_state(), cuda, np.random.get_state(legacy=False), random.getstate())

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.cuda)
        np.random.set_state(self.numpy)
        random.setstate(self.python)


class Snapshot:
    """The trainee at one moment. The values of weights and optimizer state are copied only on request."""

    def __init__(self, trainee: Trainee) -> None:
        self.weights = trainee.weights()
        self.buffers = {name: buffer.detach().clone() for name, buffer in trainee.buffers().items()}
        self.random = RandomState.now()
        self._trainee = trainee
        self._modules = [(module, module.training, dict(module._buffers)) for module in trainee.root.modules()]
        self._storages = [(weight, weight.data, weight.requires_grad) for weight in self.weights.values()]
        self._settings = [settings_of(optimizer) for optimizer in trainee.optimizers]
        self._states = [_outline(optimizer.state) for optimizer in trainee.optimizers]
        self._copies: dict[torch.Tensor, torch.Tensor] | None = None

    @property
    def has_weights(self) -> bool:
        return self._copies is not None

    def keep_weights(self, *, on_host: bool) -> None:
        """Copy what an update may change. The host has more room; the device is faster."""
        if self._copies is None:
            tensors = [weight for optimizer in self._trainee.optimizers for weight in weights_of(optimizer)]
            tensors = [weight for weight in tensors if not nn.parameter.is_lazy(weight)]
            tensors += tensors_in([list(state.values()) for state in self._states])
            self._copies = {each: each.detach().to("cpu" if on_host else None, copy=True) for each in tensors}

    def kept(self, weight: torch.Tensor) -> torch.Tensor | None:
        return (self._copies or {}).get(weight)

    def restore_buffers(self) -> None:
        for module, _, buffers in self._modules:
            module._buffers.update(buffers)
        for name, buffer in self._trainee.buffers().items():
            if name in self.buffers:
                _overwrite(buffer, self.buffers[name])

    def restore_weights(self) -> None:
        for weight, storage, _ in self._storages:
            weight.data = storage  # some optimizers assign to .data
        for optimizer, state in zip(self._trainee.optimizers, self._states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(_outline(state))
        for tensor, values in (self._copies or {}).items():
            _overwrite(tensor, values)

    def restore_all(self) -> None:
        self.restore_buffers()
        self.restore_weights()
        self.random.restore()
        for module, training, _ in self._modules:
            module.training = training
        for weight, _, requires_grad in self._storages:
            weight.requires_grad = requires_grad
        for optimizer, settings in zip(self._trainee.optimizers, self._settings, strict=True):
            apply_settings(optimizer, settings)


def _outline(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """An optimizer's state with its own dicts and lists, but the same tensors."""
    return {
        weight: {key: copy.copy(value) if isinstance(value, list) else value for key, value in entries.items()}
        for weight, entries in state.items()
        if isinstance(entries, dict)
    } | {key: value for key, value in state.items() if not isinstance(value, dict)}


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.shape == values.shape and tensor.layout == torch.strided and 0 not in tensor.stride():
        tensor.data.copy_(values)
    else:  # it was resized, or cannot be written to
        tensor.data = values.to(tensor.device, copy=True)
