"""Python's cycle collector, which would scan a growing trace again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that keeps nearly every object it makes. Tensors are freed by their reference counts all the same."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.collect(1)  # one scan of what was made, in place of one for each generation
            gc.enable()


@contextmanager
def few_full_collections() -> Iterator[None]:
    """At most one in 20 runs. Each scans the model's graphs and every trace, only to free the traces of trials."""
    before = gc.get_threshold()
    gc.set_threshold(before[0], 100, 20)  # each run counts as one collection of the middle generation
    try:
        yield
    finally:
        gc.set_threshold(*before)
