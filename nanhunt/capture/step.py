"""One `with watch.step(...)` block as it runs: what is measured, and which updates may go ahead."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from nanhunt.capture import intercept
from nanhunt.capture.calls import CallLog
from nanhunt.capture.health import Gauge, Probe
from nanhunt.capture.nesting import substitute
from nanhunt.capture.state import Snapshot, Trainee, apply_settings, settings_of, weights_of

# Below this, neither a gradient's square nor its product with the learning rate comes near fp32's limit.
SAFE_MAGNITUDE = 1e15


class _Blocked(Exception):
    """Leaves an optimizer's step from inside its closure."""


class Step:
    """A step is checked in one of two ways.

    Before its update, while the weights are intact, which needs no copy of them. Or, if `cautious`, at its end,
    against a copy: that is for steps with several updates, and for updates that can fail by themselves.
    """

    def __init__(
        self,
        trainee: Trainee,
        scaler: torch.amp.GradScaler | None,
        batch: Any,
        log: CallLog,
        gauge: Gauge,
        cautious: bool,
    ) -> None:
        self.trainee, self.scaler, self.log, self.cautious = trainee, scaler, log, cautious
        self.before = Snapshot(trainee)
        self.health = gauge.health
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self.batch = substitute(batch, torch.Tensor, self._copy)
        self.settings = [settings_of(optimizer) for optimizer in trainee.optimizers]  # as at each one's update
        self.updates = 0
        self.has_unused_gradients = False
        self.went_on_after_update = False
        self._gauge = gauge
        self._names = {weight: name for name, weight in self.before.weights.items()}
        self._unchecked_weights: list[torch.Tensor] = []
        self._scaled: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self._in_backward = self._in_scaler = False

    @contextmanager
    def observed(self) -> Iterator[None]:
        if self.cautious:
            self.before.keep_weights(on_host=False)
        with ExitStack() as attached:
            self._attach(attached.enter_context)
            yield
        self._measure_the_rest()

    def _attach(self, attach: Callable[[AbstractContextManager[None]], None]) -> None:
        attach(intercept.around_autograd(self._autograd))
        for optimizer in self.trainee.optimizers:
            attach(intercept.around(optimizer, "step", partial(self._update, optimizer)))
            attach(intercept.around(optimizer, "zero_grad", self._whole))
        if self.scaler is not None:
            self._gauge.add_number("scale", intercept.current_scale(self.scaler))
            attach(intercept.around(self.scaler, "scale", self._scale))
            attach(intercept.around(self.scaler, "step", partial(self._scaler_step, self.scaler)))
            attach(intercept.around(self.scaler, "unscale_", self._whole))
            attach(intercept.around(self.scaler, "update", self._whole))
        attach(self.log.listening(True))

    def _measure_the_rest(self) -> None:
        if self.has_unused_gradients:
            self._add_gradients(list(self._names), scaled=self.scaler is not None)
        if self.cautious or not self.updates or self.went_on_after_update:
            self._add_buffers()
        kept = self.before.kept
        self._gauge.add_norms(
            [Probe("weight", self._names[each], each, kept(each)) for each in self._unchecked_weights]
        )
        self._gauge.read()

    @property
    def peers(self) -> torch.distributed.ProcessGroup | None:
        """The ranks whose gradients this step averaged."""
        return next((model.process_group for model, averages in self.log.parallel.items() if averages), None)

    @property
    def must_be_skipped(self) -> bool:
        """Under DDP, only what every rank sees may stop an update, or their weights would part."""
        if self.peers is None:
            return bool(self.health.faults)
        averaged = (model for model, averages in self.log.parallel.items() if averages)
        shared = {self._names.get(weight) for model in averaged for weight in model.parameters()}
        return any(kind in ("gradient", "weight") and name in shared for kind, name in self.health.faults)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._copies:
            self._copies[tensor] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            self.log.stand_in(tensor, self._copies[tensor])
        return self._copies[tensor]

    def _whole(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.log.whole(original, original, *args, **kwargs)

    def _scale(self, original: Callable[..., Any], outputs: Any) -> Any:
        scaled = self._whole(original, outputs)
        if isinstance(scaled, torch.Tensor):
            self._scaled = weakref.ref(scaled), outputs
        return scaled

    def _autograd(self, run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or not kwargs["accumulate_grad"]:
            return run(outputs, *args, **kwargs)
        for output in outputs:
            if isinstance(output, torch.Tensor):
                self._gauge.add_number(
                    "loss", self._scaled[1] if self._scaled and self._scaled[0]() is output else output
                )
        self.has_unused_gradients, self._scaled = True, None
        self.went_on_after_update |= self.updates > 0
        self._in_backward = True  # a reentrant checkpoint calls backward from within
        try:
            return run(outputs, *args, **kwargs)
        finally:
            self._in_backward = False

    def _update(self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._in_scaler:
            return original(*args, **kwargs)
        closure: Any = kwargs.pop("closure", None) or (args[0] if args else None)
        was_listening = self.log.is_listening

        def checked_closure() -> Any:
            with self.log.listening(was_listening):
                loss = closure()
            if not self._allows(optimizer, was_listening):
                raise _Blocked(loss)
            return loss

        with self.log.muted():
            if closure is None:
                return original(*args, **kwargs) if self._allows(optimizer, was_listening) else None
            try:
                return original(checked_closure, *args[1:], **kwargs)
            except _Blocked as blocked:
                return blocked.args[0]

    def _scaler_step(
        self,
        scaler: torch.amp.GradScaler,
        original: Callable[..., Any],
        optimizer: Optimizer,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The scaler may never call the optimizer, so the check comes here."""
        was_listening = self.log.is_listening
        with self.log.muted():
            scaled = not intercept.is_unscaled(scaler, optimizer)
            if optimizer in self.trainee.optimizers and not self._allows(optimizer, was_listening, scaled):
                if scaled:
                    scaler.unscale_(optimizer)  # from which update() learns of the overflow
                return None
            self._in_scaler = optimizer in self.trainee.optimizers
            try:
                return original(optimizer, *args, **kwargs)
            finally:
                self._in_scaler = False

    def _allows(self, optimizer: Optimizer, log_it: bool, scaled: bool = False) -> bool:
        settings = self.settings[self.trainee.optimizers.index(optimizer)] = settings_of(optimizer)
        if log_it:
            self.log.add_update(partial(_update_again, optimizer, settings))
        weights = [weight for weight in weights_of(optimizer) if weight in self._names]
        self._add_gradients(weights, scaled)
        self.has_unused_gradients = False
        self.updates += 1
        if not self.cautious:
            self._add_buffers()
            self._gauge.read()
            if self.must_be_skipped:
                return False
            for name in self.health.names("gradient"):  # of weights outside DDP, which this rank alone holds
                self.before.weights[name].grad = None
            rates = [abs(group["lr"]) for group in settings if isinstance(group.get("lr"), float)]
            if not self.health.faults and math.prod([self.health.gradient_norm or 0, 1 + sum(rates)]) < SAFE_MAGNITUDE:
                return True
            self.before.keep_weights(on_host=True)
        self._unchecked_weights += weights
        return True

    def _add_gradients(self, weights: list[torch.Tensor], scaled: bool) -> None:
        gradients = {self._names[weight]: weight.grad for weight in weights}
        self._gauge.add_norms(
            [Probe("gradient", name, each, scaled=scaled) for name, each in gradients.items() if each is not None]
        )

    def _add_buffers(self) -> None:
        before = self.before.buffers
        buffers = self.trainee.buffers()
        self._gauge.add_norms(
            [Probe("buffer", name, buffers[name], before[name]) for name in buffers if name in before]
        )


def _update_again(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    apply_settings(optimizer, settings)
    optimizer.step()
