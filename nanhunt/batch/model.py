"""What a model asks for, and a batch that has been bound to it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # bfloat16 is ml_dtypes'


@dataclass(frozen=True)
class InputSpec:
    """One input of a model. A nested input is several of these, with dotted names."""

    name: str
    dtype: np.dtype[Any] | None = None  # None: the model does not say, as in TorchScript
    shape: tuple[int | None, ...] | None = None  # None: any rank. A None inside: any size
    required: bool = True
    group: bool = False  # a list or dict of any length: takes the entries nested under it, as "name.key"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[InputSpec, ...]
    float_dtype: np.dtype[Any] | None = None  # for floating entries whose input has no dtype


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Array]  # by the model's names, in its order
    target: Array | None = None
    entry_names: dict[str, str] = field(default_factory=dict)  # input name -> the name in the user's file
    target_name: str = "target"  # as in the user's file
    decisions: tuple[str, ...] = ()  # each binding, cast or reshape that was not obvious, as a sentence
    overflowed: dict[str, Array] = field(default_factory=dict)  # input name -> its values before a cast made Inf
    sample_ids: tuple[str, ...] | None = None

    @property
    def size(self) -> int | None:
        """The number of samples: the commonest first dimension, or on a tie the earliest."""
        sizes = Counter(len(array) for array in self._arrays() if array.ndim)
        return sizes.most_common(1)[0][0] if sizes else None

    def is_per_sample(self, array: Array) -> bool:
        return array.ndim > 0 and len(array) == self.size

    def take(self, rows: Sequence[int]) -> Self:
        """These samples, in this order. Entries that all samples share stay whole."""

        def pick(array: Array) -> Array:
            return array[list(rows)] if self.is_per_sample(array) else array

        target = None if self.target is None else pick(self.target)
        return replace(self, inputs={name: pick(array) for name, array in self.inputs.items()}, target=target)

    def overwrite(self, rows: Collection[int], filler: int) -> Self:
        """The same shapes, with a copy of sample `filler` in the place of each of `rows`."""
        return self.take([filler if row in rows else row for row in range(self.size or 0)])

    def _arrays(self) -> list[Array]:
        return [*self.inputs.values(), *([] if self.target is None else [self.target])]
