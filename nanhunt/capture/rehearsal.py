"""Run a step again under the recorder, and put together its capture."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch.linalg import LinAlgError
from torch.optim import Optimizer

import nanhunt
from nanhunt.capture import aten, intercept
from nanhunt.capture.calls import Replay
from nanhunt.capture.format import BACKWARD, RAISED, SCALAR_READ, UPDATE, Capture, Manifest, SavedOptimizer
from nanhunt.capture.ledger import Ledger
from nanhunt.capture.nesting import find
from nanhunt.capture.recorder import Recorder
from nanhunt.capture.state import RandomState, Snapshot, Trainee
from nanhunt.capture.step import Step
from nanhunt.capture.trees import refs_in

_CHECK_VALUES = {"aten::binary_cross_entropy", "aten::multinomial"}
_OPS_IN_A_CHECK = 8  # between a NaN and the Python code that raises over it, as in torch.distributions


class Recording:
    """The trainee's present state and a batch, and then the ops that run on them."""

    def __init__(
        self, trainee: Trainee, batch: Any, settings: list[list[dict[str, Any]]], target: torch.Tensor | None = None
    ) -> None:
        self._ledger = ledger = Ledger()
        weights = trainee.weights()
        for name, weight in weights.items():
            ledger.adopt(weight, "weight", name)
        for name, buffer in trainee.buffers().items():
            ledger.adopt(buffer, "buffer", name)
        for name, tensor in find(batch, torch.Tensor):
            ledger.adopt(tensor, "input", name or "batch")
        if target is not None:
            ledger.store(target, "target", "target")
        names = {weight: name for name, weight in weights.items()}
        self._state = Manifest.model_construct(
            versions={"nanhunt": nanhunt.__version__, "torch": str(torch.__version__)},
            device=next((weight.device.type for weight in weights.values()), "cpu"),
            batch=ledger.adopt_state(batch, "batch"),
            random=ledger.adopt_state(asdict(RandomState.now()), "random"),
            optimizers=[self._save(*each, names) for each in zip(trainee.optimizers, settings, strict=True)],
        )
        self.recorder = Recorder(trainee, ledger)
        self.error: Exception | None = None  # that ended the run

    @property
    def ends_at_a_bad_value(self) -> bool:
        """An op refused its operand's values, or Python code raised just after it had looked at a NaN."""
        ops, last_nan = self.recorder.ops, self.recorder.last_nan
        if ops and ops[-1].seen == RAISED:
            return ops[-1].op in _CHECK_VALUES or isinstance(self.error, LinAlgError)
        return last_nan is not None and len(ops) - last_nan[0] <= _OPS_IN_A_CHECK and ops[-1].op == SCALAR_READ

    def capture(self, started: float, notes: list[str], outputs: Any = None, **details: Any) -> Capture:
        """It refers to the trainee's own tensors, so write it before they change."""
        ledger, ops = self._ledger, self.recorder.ops
        if self.error is not None:
            notes = [*notes, f"The recording ends at a {type(self.error).__name__}: {self.error!s:.300}"]
        if self.recorder.last_nan is not None:
            outputs = self.recorder.last_nan[1]
        state = [key for key, entry in ledger.entries.items() if entry.role not in ("constant", "uninitialised")]
        ends = [index for index, op in enumerate(ops) if op.op in (BACKWARD, UPDATE) or op.seen is not None]
        ops = aten.needed(ops, state + refs_in(outputs), ends)
        used = {*state, *refs_in(outputs), *(key for op in ops for key in op.operands)}
        entries = {key: entry for key, entry in ledger.entries.items() if key in used}
        sources = ledger.sources(started)
        if edited := sorted({source.file for source in sources if source.code is None}):
            notes = [*notes, f"No source text for {', '.join(edited)}: unreadable, or edited since the run began."]
        details |= {"ops": ops, "outputs": outputs, "tensors": entries, "sources": sources}
        manifest = self._state.model_copy(update=details | {"notes": notes + sorted(self.recorder.notes)})
        return Capture(manifest, {key: ledger.tensors[key] for key in entries})

    def _save(self, optimizer: Optimizer, settings: list[dict[str, Any]], names: dict[Any, str]) -> SavedOptimizer:
        kind = type(optimizer)
        home = "torch.optim" if getattr(torch.optim, kind.__name__, None) is kind else kind.__module__
        groups = [group | {"params": [names[weight] for weight in group["params"]]} for group in settings]
        state = {names[weight]: entries for weight, entries in optimizer.state.items() if weight in names}
        return SavedOptimizer(
            kind=f"{home}.{kind.__name__}",
            groups=self._ledger.adopt_state(groups, "settings"),
            state={name: self._ledger.adopt_state(entries, name) for name, entries in state.items()},
        )


@contextmanager
def rewound(step: Step) -> Iterator[None]:
    """Within, the trainee is as it was before the step. Afterwards it is as the step left it."""
    after = Snapshot(step.trainee)
    if step.before.has_weights:
        after.keep_weights(on_host=True)
    step.before.restore_all()
    try:
        yield
    finally:
        after.restore_all()


def rehearse(step: Step, with_updates: bool = True, find_nan: bool = False) -> Recording:
    """Call this while `rewound`. The loss is not scaled, so what fails now is not the scaler's doing."""
    recording = Recording(step.trainee, step.batch, step.settings)
    recorder, replay = recording.recorder, Replay()
    recorder.find_nan = find_nan
    try:
        with ExitStack() as settings:
            if step.scaler is not None:
                settings.enter_context(intercept.scaler_switched_off(step.scaler))
            with recorder.recording():
                for call in step.log.calls:
                    if with_updates or not call.is_update:
                        recorder.line = call.line
                        replay.run(call)
    except Exception as error:  # the user's own, or ours: the ops up to here are still worth having
        recording.error = error.with_traceback(None)
    finally:
        step.before.restore_all()
    return recording
