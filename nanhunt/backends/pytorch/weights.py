"""A model's parameters and buffers, and lending them to one run in another type or with other values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from nanhunt.backends.pytorch.arrays import dtype_name, to_tensor
from nanhunt.backends.pytorch.tracer import Tracer
from nanhunt.batch.model import Array
from nanhunt.trace import Origin, Reading


class Weights:
    def __init__(self, parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> None:
        self.parameters, self.buffers = dict(parameters), dict(buffers)
        self.all = self.parameters | self.buffers
        self.trainable = {name: each for name, each in self.parameters.items() if each.requires_grad}
        self.size = sum(each.numel() * each.element_size() for each in self.all.values())
        # Parameters do not change between runs, so each is cast and measured once for each type.
        self._casts: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self._readings: dict[tuple[str, torch.dtype], Reading] = {}
        self._as_saved: set[str] = set()

    @property
    def float_dtype(self) -> str | None:
        """The type of most of the model."""
        floats = [each for each in self.all.values() if each.is_floating_point()]
        return dtype_name(max(floats, key=torch.Tensor.numel).dtype) if floats else None

    @contextmanager
    def lent(
        self, casts: Mapping[torch.dtype, torch.dtype], replaced: Mapping[str, Array], train: bool
    ) -> Iterator[None]:
        """The model's own tensors hold other data for a while, so that ties and aliases among them stay."""
        saved = {name: each.data for name, each in self.all.items()}
        self._as_saved = set() if train else self.parameters.keys() - replaced.keys()
        try:
            for name, tensor in self.all.items():
                dtype = casts.get(tensor.dtype, tensor.dtype)
                if name in replaced:
                    tensor.data = to_tensor(replaced[name], tensor.device).to(dtype)
                elif name not in self._as_saved:
                    tensor.data = saved[name].to(dtype, copy=True)
                elif dtype != tensor.dtype:
                    if (name, dtype) not in self._casts:
                        self._casts[name, dtype] = saved[name].to(dtype)
                    tensor.data = self._casts[name, dtype]
            yield
        finally:
            for name, tensor in self.all.items():
                tensor.grad = None
                tensor.data = saved[name]

    @contextmanager
    def replaced(self, replaced: Mapping[str, Array]) -> Iterator[None]:
        """As saved, but for these values; and on the CPU, so that a file written now loads anywhere."""
        with self.lent({}, replaced, train=False):
            for tensor in self.all.values():
                tensor.data = tensor.data.cpu()
            yield

    def declare(self, tracer: Tracer) -> dict[str, Reading]:
        readings = {}
        for name, tensor in self.all.items():
            origin = Origin("parameter" if name in self.parameters else "buffer", name)
            key = (name, tensor.dtype) if name in self._as_saved and not tracer.probe.count_below else None
            readings[name] = tracer.declare(tensor, origin, self._readings.get(key) if key else None)
            if key:
                self._readings[key] = readings[name]
        return readings
