"""Tell whether a step went wrong, with one read from the device."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import torch

Kind = Literal["loss", "gradient", "weight", "buffer", "scale"]


@dataclass(frozen=True)
class Probe:
    kind: Kind
    name: str
    tensor: torch.Tensor
    before: torch.Tensor | None = None  # what was non-finite in this already is no fault
    scaled: bool = False

    def is_faulty(self) -> bool:
        return count_non_finite(self.tensor) > (0 if self.before is None else count_non_finite(self.before))


@dataclass
class Health:
    faults: set[tuple[Kind, str]] = field(default_factory=set)
    loss: float | None = None
    gradient_norm: float | None = None
    scale: float | None = None

    def names(self, kind: Kind) -> list[str]:
        return sorted(name for faulty_kind, name in self.faults if faulty_kind == kind)

    def describe(self) -> str:
        parts = [f"the loss is {self.loss}"] if self.names("loss") else []
        kinds: tuple[Kind, ...] = ("gradient", "weight", "buffer")
        for kind in kinds:
            if names := self.names(kind):
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                parts.append(f"NaN or Inf in the {kind} {'of ' if kind == 'gradient' else ''}{names[0]}{more}")
        return "; ".join(parts)


class Gauge:
    """Reduces tensors on their device as they come, and reads all the results together."""

    def __init__(self, unchanging: set[str]) -> None:
        self.health = Health()
        self._unchanging = unchanging  # masks of -inf and the like, which would need a second look at every step
        self._probes: list[Probe] = []
        self._numbers: list[torch.Tensor] = []

    def add_number(self, kind: Kind, tensor: torch.Tensor) -> None:
        self._probes.append(Probe(kind, kind, tensor.detach()))
        self._numbers.append(tensor.detach().sum(dtype=torch.float32).reshape(1))

    def add_norms(self, probes: list[Probe]) -> None:
        groups = defaultdict(list)
        for probe in probes:
            tensor = probe.tensor
            if (tensor.is_floating_point() or tensor.is_complex()) and probe.name not in self._unchanging:
                groups[tensor.device, tensor.dtype].append(probe)
        for (_, dtype), group in groups.items():
            wide = torch.float32 if dtype.itemsize < 4 else None
            with torch.no_grad():
                norms = torch._foreach_norm([_values(probe.tensor) for probe in group], 2, dtype=wide)
            self._probes += group
            self._numbers.append(torch.stack(norms).float())

    def read(self) -> None:
        """Bring `health` up to date with all that was added since the last read."""
        if not self._probes:
            return
        device = self._numbers[-1].device
        numbers = torch.cat([number.to(device) for number in self._numbers]).tolist()
        health, gradient_norms = self.health, []
        for probe, number in zip(self._probes, numbers, strict=True):
            if probe.kind == "scale":
                health.scale = number
                continue
            if probe.kind == "loss":
                health.loss = (health.loss or 0.0) + number
            elif probe.kind == "gradient":
                gradient_norms.append(number / health.scale if probe.scaled and health.scale else number)
            if not math.isfinite(number):
                self._look_closer(probe, number)
        if gradient_norms:
            health.gradient_norm = math.hypot(health.gradient_norm or 0.0, *gradient_norms)
        self._probes, self._numbers = [], []

    def _look_closer(self, probe: Probe, number: float) -> None:
        """The norm of finite values can overflow."""
        if (math.isnan(number) and probe.before is None) or probe.is_faulty():
            self.health.faults.add((probe.kind, probe.name))
        elif probe.kind == "buffer" and probe.before is not None and _same(probe.tensor, probe.before):
            self._unchanging.add(probe.name)


def count_non_finite(tensor: torch.Tensor) -> int:
    return int((~_values(tensor.detach()).isfinite()).sum())


def _values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(_values(first), _values(second), 0, 0, equal_nan=True)
