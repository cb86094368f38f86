"""Take the extremes of tensors where they lie, and read them from the device all at once."""

import torch

from nanhunt.backends.pytorch.arrays import dtype_name
from nanhunt.trace import Reading

_MEASURABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Meter:
    def __init__(self, count_below: float | None = None) -> None:
        self._count_below = count_below
        self._pending: list[tuple[Reading, tuple[torch.Tensor, ...]]] = []
        self._copies: list[tuple[Reading, Reading]] = []

    def measure(self, tensor: torch.Tensor) -> Reading:
        """The reading has its numbers after the next `flush`."""
        reading = describe(tensor)
        with torch._C._DisableTorchDispatch():
            values = _plain_values(tensor.detach() if tensor.requires_grad else tensor)
            if values.dtype in _MEASURABLE and values.numel():
                numbers: tuple[torch.Tensor, ...] = torch.aminmax(values)  # one pass, and it keeps NaN
                if self._count_below:
                    numbers += (((values.abs() < self._count_below) & (values != 0)).sum(),)
                self._pending.append((reading, numbers))
        return reading

    def same_as(self, tensor: torch.Tensor, known: Reading) -> Reading:
        """For a view that holds all the values of a tensor already measured."""
        reading = describe(tensor)
        self._copies.append((reading, known))
        return reading

    def flush(self) -> None:
        if self._pending:
            numbers = iter(_read([number for _, numbers in self._pending for number in numbers]))
            for reading, _ in self._pending:
                reading.low, reading.high = next(numbers), next(numbers)
                if self._count_below:
                    reading.tiny = int(next(numbers))
        for reading, known in self._copies:
            reading.low, reading.high, reading.tiny = known.low, known.high, known.tiny
        self._pending, self._copies = [], []


def describe(tensor: torch.Tensor) -> Reading:
    return Reading(dtype_name(tensor.dtype), () if tensor.is_nested else tuple(tensor.shape))


def _plain_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.to_dense() if tensor.is_mkldnn else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_contiguous():  # in the order of memory, a transposed tensor needs no copy
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor


def _read(numbers: list[torch.Tensor]) -> list[float]:
    """The one transfer to the host."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, number in enumerate(numbers):
        groups.setdefault((number.device, number.dtype), []).append(index)
    device = next((device for device, _ in groups if device.type != "cpu"), torch.device("cpu"))
    with torch._C._DisableTorchDispatch():
        stacks = [torch.stack([numbers[i] for i in group]).to(device, torch.float64) for group in groups.values()]
        values = torch.cat(stacks).tolist()
    placed = dict(zip((index for group in groups.values() for index in group), values, strict=True))
    return [placed[index] for index in range(len(numbers))]
