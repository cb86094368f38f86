"""Watch a training loop, and capture the step that fails."""

import logging
import shlex
import time
import traceback
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from nanhunt.backends.sources import is_library
from nanhunt.capture import intercept
from nanhunt.capture.archive import write_capture
from nanhunt.capture.calls import CallLog
from nanhunt.capture.health import Gauge
from nanhunt.capture.rehearsal import Recording, rehearse, rewound
from nanhunt.capture.state import Models, Optimizers, Trainee, weights_of
from nanhunt.capture.step import Step
from nanhunt.errors import BadInput, NonFiniteStep
from nanhunt.report import StepRecord

OnFailure = Literal["raise", "skip"]
DEFAULT_FOLDER = "nanhunt-captures"
DEFAULT_MAX_CAPTURES = 3
HISTORY_STEPS = 200
logger = logging.getLogger("nanhunt")


class Watch:
    """Watches the steps of a training loop for NaN and Inf.

    `model` and `optimizer` may be lists, as for a GAN. A step that fails is written to a zip in `out`, for
    `nanhunt diagnose`, and undone. Then NonFiniteStep is raised, unless `on_failure` is "skip". After
    `max_captures` files, failing steps are only logged.

        watch = nanhunt.watch(model, optimizer)
        for batch in loader:
            with watch.step(batch):
                ...
    """

    _can_stop_errors = True

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        out: str | Path = DEFAULT_FOLDER,
        scaler: torch.amp.GradScaler | None = None,
        on_failure: OnFailure = "raise",
        max_captures: int = DEFAULT_MAX_CAPTURES,
    ) -> None:
        if on_failure not in ("raise", "skip"):
            raise BadInput(f"on_failure is {on_failure!r}.", 'Pass "raise" or "skip".')
        self.out = Path(out)
        if self.out.exists() and not self.out.is_dir():
            raise BadInput(f"{self.out} is a file.", "Pass a folder as `out`.")
        self.steps = 0  # the number of the next step; set it when a run resumes
        self.failures = 0
        self.captures: list[Path] = []
        self._trainee = Trainee(model, optimizer)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._on_failure, self._max_captures = on_failure, max_captures
        self._history: deque[StepRecord] = deque(maxlen=HISTORY_STEPS)
        self._started = time.time()
        self._unchanging: set[str] = set()
        self._see_through: nn.Module | None = None
        self._previous: Literal["none", "updated", "accumulated"] = "none"
        self._goes_on_after_update = self._in_step = False

    @contextmanager
    def step(self, batch: Any = None, ids: Any = None) -> Iterator[None]:
        """Put the forward pass, the backward pass and the update inside. `ids` name the batch's samples."""
        if self._in_step:
            raise BadInput("A watched step is already running.", "Use one `with watch.step(batch)` at a time.")
        if isinstance(ids, str) or not isinstance(ids, Collection | None):
            raise BadInput(f"ids is a {type(ids).__name__}.", "Pass a list or tensor with one id for each sample.")
        log, gauge = CallLog(self._see_through), Gauge(self._unchanging)
        step = Step(self._trainee, self._scaler, batch, log, gauge, self._needs_caution())
        if self._previous == "none":  # what the block does is not known yet
            step.before.keep_weights(on_host=not step.cautious)
        self._in_step = True
        try:
            with step.observed():
                yield
        except (RuntimeError, ValueError) as error:
            if not self._on_error(step, ids, error):
                raise
        else:
            if not (step.health.faults and self._on_fault(step, ids)):
                self._history.append(self._record(step))
        finally:
            self._in_step = False
            self._goes_on_after_update |= step.updates > 1 or step.went_on_after_update
            self._previous = "accumulated" if step.has_unused_gradients else "updated"
            self.steps += 1

    def _needs_caution(self) -> bool:
        optimizers = self._trainee.optimizers
        if len(optimizers) > 1 or self._goes_on_after_update:
            return True
        return any(
            any(group.get("eps") == 0 for group in optimizer.param_groups)
            or any(weight.dtype == torch.float16 for weight in weights_of(optimizer))
            for optimizer in optimizers
        )

    def _on_fault(self, step: Step, ids: Any) -> bool:
        """False if it was only the loss scale that was too high."""
        health = step.health
        peers = step.peers if step.must_be_skipped else None
        path = None
        with rewound(step):
            if self._scaler is None:
                rehearsal = rehearse(step) if self._has_room else None
                own_loss = bool(health.names("loss")) and not step.cautious  # else an earlier update may be to blame
                guilty = peers is None or own_loss or bool(rehearsal and rehearsal.recorder.failed)
            else:
                guilty = any(kind != "gradient" for kind, _ in health.faults)
                guilty = guilty or rehearse(step, with_updates=step.cautious).recorder.failed
                rehearsal = rehearse(step) if guilty and self._has_room else None
            guilty_ranks = _ranks_where(guilty, step, peers)
            if self._scaler is not None and not guilty_ranks:
                health.gradient_norm = None
                return False
            if rehearsal is not None and _rank() in (guilty_ranks[: self._max_captures] or [0]):
                path = self._write(step, ids, health.describe(), rehearsal)
            if peers is not None:
                dist.barrier(peers)  # a launcher ends every rank as soon as one raises
        origin = f", from rank {', '.join(map(str, guilty_ranks))}" if peers is not None and guilty_ranks else ""
        self._fail(step, health.describe() + origin, path, undo=step.must_be_skipped)
        return True

    def _on_error(self, step: Step, ids: Any, error: Exception) -> bool:
        """Distributions, BCE and Cholesky raise over a bad value. False if the error must go on its way."""
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
            return False
        symptom = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.:'):.200}"
        with rewound(step):
            rehearsal = rehearse(step, find_nan=True)
            if not rehearsal.ends_at_a_bad_value:
                return False
            path = self._write(step, ids, symptom, rehearsal) if self._has_room else None
        # Under DDP the other ranks wait for gradients that will not come. And the user's own checks stay theirs.
        is_torchs = rehearsal.error is not None or is_library(traceback.extract_tb(error.__traceback__)[-1].filename)
        if step.log.parallel or not is_torchs or not self._can_stop_errors:
            if path is not None:
                error.add_note(f"nanhunt: {_next_steps(path)}")
            return False
        if self._scaler is not None:
            intercept.forget_step(self._scaler)
        self._fail(step, symptom, path, undo=True)
        return True

    def _fail(self, step: Step, symptom: str, path: Path | None, undo: bool) -> None:
        step.before.restore_buffers()
        if undo:
            step.before.restore_weights()
            for weight in step.before.weights.values():
                weight.grad = None
            step.has_unused_gradients = False
        self.failures += 1
        message = f"Step {self.steps} failed: {symptom}."
        if path is not None:
            message += f" {_next_steps(path)}"
        elif not self._has_room:
            message += f" No capture was written, since max_captures is {self._max_captures}."
        if self._on_failure == "raise":
            logger.error("%s", message)
            raise NonFiniteStep(message, path, self.steps)
        outcome = "The step was skipped." if undo else "The averaged gradients were finite, so the update stands."
        logger.warning("%s\n%s", message, outcome)

    @property
    def _has_room(self) -> bool:
        return len(self.captures) < self._max_captures

    def _write(self, step: Step, ids: Any, symptom: str, recording: Recording) -> Path | None:
        notes = []
        if self._previous == "accumulated":
            notes.append("Gradients that earlier blocks accumulated are not in the capture.")
        if self._scaler is not None:
            notes.append("The step was recorded with a loss scale of 1.")
        path = self._free_path()
        try:
            capture = recording.capture(
                self._started,
                notes,
                step=self.steps,
                rank=_rank(),
                symptom=symptom,
                sample_ids=None if ids is None else [str(each) for each in _as_list(ids)],
                history=[*self._history, self._record(step)],
                scaler=self._scaler and self._scaler.state_dict() | {"scale": step.health.scale},
            )
            write_capture(capture, path)
        except Exception:  # a full disk must not end a run that is meant to skip, nor leave other ranks waiting
            logger.exception("Step %d could not be captured in %s.", self.steps, self.out)
            return None
        self.captures.append(path)
        return path

    def _free_path(self) -> Path:
        rank = f"-rank{_rank()}" if dist.is_available() and dist.is_initialized() else ""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-step{self.steps}{rank}"
        paths = (self.out / (f"{stem}-{number}.zip" if number else f"{stem}.zip") for number in count())
        return next(path for path in paths if not path.exists())

    def _record(self, step: Step) -> StepRecord:
        health = step.health
        rate = step.settings[0][0].get("lr") if step.settings else None
        lr = rate if isinstance(rate, int | float) else None  # a tensor would cost another read
        return StepRecord(
            step=self.steps, loss=health.loss, gradient_norm=health.gradient_norm, lr=lr, scale=health.scale
        )


def _next_steps(path: Path) -> str:
    return (
        f"It is captured in {path}, which holds your weights, the batch and lines of your source. "
        f"To find the cause, run: nanhunt diagnose {shlex.quote(str(path))}"
    )


def _as_list(ids: Any) -> list[Any]:
    return [each.tolist() if hasattr(each, "tolist") else each for each in ids]


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _ranks_where(condition: bool, step: Step, peers: dist.ProcessGroup | None) -> list[int]:
    """Every peer has seen the same averaged gradients fail, so every peer gets here."""
    if peers is None:
        return [_rank()] if condition else []
    votes = torch.zeros(dist.get_world_size(), device=next(iter(step.before.weights.values())).device)
    votes[_rank()] = condition
    dist.all_reduce(votes, group=peers)
    return votes.nonzero().flatten().tolist()
