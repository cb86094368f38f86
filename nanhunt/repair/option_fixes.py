"""The fixes that change options alone: the optimizer's settings, the precision of the weights, the loss scale."""

import math
from collections.abc import Iterator
from typing import Any

from nanhunt import dtypes
from nanhunt.analysis import training
from nanhunt.analysis.fault import Fault
from nanhunt.repair.trial import Trial
from nanhunt.rules.catalogue import RULES
from nanhunt.words import number

_CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
_MAX_LOWERINGS = 16
_AUTOCAST = """\
model.float()  # in place of model.half(): the weights and the optimizer's state stay in float32
with torch.autocast("cuda", dtype=torch.{dtype}):
    loss = criterion(model(inputs), target)
scaler.scale(loss).backward()  # scaler = torch.amp.GradScaler()
scaler.step(optimizer)
scaler.update()"""


def optimizer_trials(fault: Fault) -> list[Trial]:
    """Those that lower the loss about as well as the best come first, the smallest change before the others."""
    trials: list[Trial] = []
    if fault.cause == "divergence" and not fault.setup.trace.step:
        return trials  # a recording begins after the damage, which no setting undoes
    if fault.cause == "optimizer-epsilon":
        for eps in (1e-4, 1e-3) if fault.setup.narrowest == "float16" else (training.DEFAULT_EPS, 1e-4):
            trials.append(_trial(fault, "optimizer-epsilon", eps=eps))
            if not trials[-1].rejected:
                break
    if fault.cause != "divergence":
        trials += master_weights(fault)
    if all(trial.rejected for trial in trials):
        trials += _lower_rates(fault)
    best = max((_progress(trial) for trial in trials if not trial.rejected), default=0.0)
    return sorted(trials, key=lambda trial: bool(trial.rejected) or _progress(trial) < best / 2)


def master_weights(fault: Fault) -> Iterator[Trial]:
    precision = fault.setup.options.precision
    if precision in ("fp16", "bf16"):
        yield _trial(fault, "master-weights", precision=f"amp-{precision}")


def loss_scale_trials(fault: Fault) -> Iterator[Trial]:
    scale = fault.setup.options.loss_scale
    if scale <= 1 or (at_one := _trial(fault, "lower-loss-scale", loss_scale=1.0)).rejected:
        return
    low, high, best = 0, math.ceil(math.log2(scale)), at_one  # exponents: the first works, the second does not
    while high - low > 1:
        middle = (low + high) // 2
        trial = _trial(fault, "lower-loss-scale", loss_scale=2.0**middle)
        low, high, best = (low, middle, best) if trial.rejected else (middle, high, trial)
    yield best


def _lower_rates(fault: Fault) -> list[Trial]:
    """Down in steps of about three, until the loss falls less than it did at the rate before."""
    options = fault.setup.options
    rate = options.lr or training.DEFAULT_LR.get(str(options.optimizer), 1e-3)
    trials: list[Trial] = []
    for lowering in range(1, _MAX_LOWERINGS):
        trials.append(trial := _trial(fault, "lower-learning-rate", lr=float(f"{rate / 10 ** (lowering / 2):.0e}")))
        passed = [each for each in trials if not each.rejected]
        if fault.setup.lab.out_of_time("no lower learning rate was tried"):
            break
        if len(passed) > 1 and _progress(trial) < 1.2 * _progress(passed[-2]):
            break
    passed = sorted((each for each in trials if not each.rejected), key=_progress, reverse=True)
    return passed[:1] + [each for each in trials if each.rejected][-3:]


def _trial(fault: Fault, rule: str, **changes: Any) -> Trial:
    trial = Trial(fault, RULES[rule], lambda setup: setup.but(options=setup.options.model_copy(update=changes)))
    trial.snippet = _snippet(fault, changes)
    if not trial.begin():
        return trial
    trace, (setting,) = trial.after.trace, (f"{name}={value}" for name, value in changes.items())
    if not trace.clean:
        trial.rejected = f"With {setting} it still fails" + (f", at step {trace.step}." if trace.step else ".")
    elif trace.final_loss is None:
        trial.measured = f"With {setting} every result is finite."
    else:
        moved = f"the loss goes from {number(trace.history[0].loss or 0.0)} to {number(trace.final_loss)}"
        trial.measured = f"With {setting} every step is finite, and {moved}."
        if fault.phase == "optimizer" and not _progress(trial) > 0:
            trial.rejected = f"With {setting} {moved}, so it does not learn."
    return trial


def _progress(trial: Trial) -> float:
    trace = trial.after.trace
    return 0.0 if trace.final_loss is None else (trace.history[0].loss or 0.0) - trace.final_loss


def _snippet(fault: Fault, changes: dict[str, Any]) -> str:
    options = fault.setup.options.model_copy(update=changes)
    if "precision" in changes:
        return _AUTOCAST.format(dtype=dtypes.OF_AUTOCAST[options.precision])
    if "loss_scale" in changes:
        return f"scaler = torch.amp.GradScaler(init_scale={options.loss_scale})"
    settings = "".join(f", {name}={value:g}" for name in ("lr", "eps") if (value := getattr(options, name)) is not None)
    kind = _CLASSES.get(str(options.optimizer))
    return f"optimizer = {f'torch.optim.{kind}' if kind else 'YourOptimizer'}(model.parameters(){settings})"
