"""Failures that the optimizer answers for."""

import math
from collections.abc import Sequence
from statistics import median

from nanhunt import dtypes
from nanhunt.analysis.lab import Setup
from nanhunt.report import StepRecord
from nanhunt.trace import Event

DEFAULT_LR = {"sgd": 1e-3, "adam": 1e-3, "adamw": 1e-3, "rmsprop": 1e-2}
DEFAULT_EPS = 1e-8
_GROWTH = 10


def finite_values(history: Sequence[StepRecord], field: str) -> list[float]:
    values = (getattr(record, field) for record in history)
    return [value for value in values if value is not None and math.isfinite(value)]


def diverged(history: Sequence[StepRecord]) -> bool:
    """For steps on one batch, whose loss has no noise."""
    losses, weights = finite_values(history, "loss"), finite_values(history, "largest_weight")
    if len(history) < 2 or not losses:
        return False
    if max(losses) - losses[0] > 2 * abs(losses[0]):
        return True
    # One step can be enough to leave no finite loss to compare.
    return losses[-1] >= losses[0] and bool(weights) and weights[-1] > _GROWTH * weights[0]


def diverged_in_training(history: Sequence[StepRecord]) -> bool:
    """For a recorded run, whose loss moves with each batch: one bad batch makes a spike, and divergence a climb."""
    losses = finite_values(history[:-1], "loss")
    if len(losses) < 4:
        return False
    calm = median(losses[: max(len(losses) // 4, 1)])
    return min(losses[-2:]) - calm > _GROWTH * abs(calm) and losses[-1] > median(losses[-5:-1])


def update_cause(setup: Setup, event: Event) -> str:
    options, dtype = setup.options, event.outputs[0].dtype
    eps = DEFAULT_EPS if options.eps is None else options.eps
    vanishes = options.optimizer != "sgd" and eps < dtypes.limits(dtype).smallest
    return "optimizer-epsilon" if vanishes else "update-overflow"
