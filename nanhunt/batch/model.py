"""What a model asks for, and a batch that has been bound to it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from nanhunt.batch.casting import cast, count_overflows, describe_cast
from nanhunt.batch.tensors import Array, is_float
from nanhunt.upload.wording import quoted

__all__ = ["Array", "Batch", "InputSpec", "Signature"]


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
    whole_numbers: tuple[str, ...] = ()  # inputs read as int64 from text, which may as well be floats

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
        return replace(
            self,
            inputs={name: pick(array) for name, array in self.inputs.items()},
            target=target,
            overflowed={name: pick(array) for name, array in self.overflowed.items()},
        )

    def overwrite(self, rows: Collection[int], filler: int) -> Self:
        """The same shapes, with a copy of sample `filler` in the place of each of `rows`."""
        return self.take([filler if row in rows else row for row in range(self.size or 0)])

    def with_dtype(self, names: Iterable[str], dtype: DTypeLike) -> Self:
        """These inputs cast, with a record of each cast and of what overflowed."""
        inputs, overflowed, decisions = dict(self.inputs), dict(self.overflowed), list(self.decisions)
        for name in names:
            before = inputs[name]
            after = inputs[name] = cast(before, dtype, f"The input {quoted(name)}")
            if after is not before:
                decisions.append(describe_cast(quoted(name), before, after))
            if count_overflows(before, after):
                overflowed.setdefault(name, before)
        return replace(self, inputs=inputs, overflowed=overflowed, decisions=tuple(decisions))

    def with_whole_numbers_as(self, dtype: DTypeLike) -> Self | None:
        """The whole numbers of a JSON or CSV file as floats, or None if there are none."""
        return replace(self.with_dtype(self.whole_numbers, dtype), whole_numbers=()) if self.whole_numbers else None

    def other_readings(self, float_dtype: DTypeLike) -> Iterator[Self]:
        """What to try in turn when a model that declares no dtypes or shapes raises on this batch."""
        readings = [self]
        if as_floats := self.with_whole_numbers_as(float_dtype):
            readings.append(as_floats)
            if len(self.whole_numbers) > 1:  # ids beside features
                readings += [self.with_dtype([name], float_dtype) for name in self.whole_numbers]
        if unlike := [name for name, x in self.inputs.items() if is_float(x.dtype) and x.dtype != float_dtype]:
            readings.append(self.with_dtype(unlike, float_dtype))
        yield from readings[1:]
        yield from (reading._as_one_sample() for reading in readings)

    def _as_one_sample(self) -> Self:
        def lifted(arrays: dict[str, Array]) -> dict[str, Array]:
            return {name: array[np.newaxis] if array.ndim else array for name, array in arrays.items()}

        return replace(
            self,
            inputs=lifted(self.inputs),
            overflowed=lifted(self.overflowed),
            target=None if self.target is None else self.target[np.newaxis],
            decisions=(*self.decisions, "Added a batch dimension, since the model does not run without one."),
        )

    def _arrays(self) -> list[Array]:
        return [*self.inputs.values(), *([] if self.target is None else [self.target])]
