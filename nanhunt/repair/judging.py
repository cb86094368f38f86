"""Tries an edit of the graph, and judges whether the model still computes what it did."""

from dataclasses import replace

import numpy as np

from nanhunt.analysis.births import find_suspects, is_birth, raised_over_a_value
from nanhunt.analysis.fault import Fault
from nanhunt.analysis.outputs import CLOSE, NEGLIGIBLE, WRONG, float_outputs, output_error
from nanhunt.batch.model import Array
from nanhunt.distance import as_real, relative_error
from nanhunt.dtypes import WIDER
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import SetOperand
from nanhunt.repair.trial import Trial
from nanhunt.rules.catalogue import TOO_LARGE
from nanhunt.rules.rule import Candidate
from nanhunt.trace import Probe, Trace
from nanhunt.words import number

GRADIENTS_CLOSE, GRADIENTS_WRONG = 0.05, 0.5


def try_candidate(fault: Fault, candidate: Candidate) -> Trial:
    edits = candidate.edits
    trial = Trial(fault, candidate.rule, lambda setup: setup.edited(edits), edits, candidate.variant)
    if trial.begin():
        _Comparison(trial).judge(cautious=candidate.unproven or candidate.rule.kind == "guard")
        if candidate.unproven and trial.deviation is None:
            trial.rejected = "There was no sound result to show that it leaves the function unchanged."
    # A copy leaves out the cached run, whose outputs a long search would otherwise pile up.
    return replace(trial) if trial.rejected else trial


class _Comparison:
    """Holds an edited graph to what is known to be right: a wider run, the sound samples, or the sound outputs."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.fault, self.setup = trial, trial.fault, trial.fault.setup
        self.trace = trial.after.trace
        self.said: list[str] = []

    def judge(self, cautious: bool) -> None:
        """`cautious`, for a fix that may change the function: see also what it does to later ops and gradients."""
        trial, fault = self.trial, self.fault
        shadow = self._shadow() if trial.rule.kind != "guard" and (not trial.rule.extends or fault.silent) else None
        if shadow:
            self._compare(self.trace, shadow, f"the original run in {WIDER[self._narrow()]}")
        if not trial.rejected and not (shadow and shadow.clean):
            if fault.sound and not fault.sound.trace.raised:
                self._compare(trial.change(fault.sound).trace, fault.sound.trace, "the original on the sound samples")
            if not self.setup.trace.raised and (not fault.sound or self._only_gradients_fail()):
                self._compare_sound_outputs()
        if not trial.rejected and trial.deviation is None and trial.rule.kind == "guard":
            self._compare_at_the_op()
        if not trial.rejected:
            self._check_products()
        if not trial.rejected and cautious:
            self._check_side_effects()
        trial.measured = (
            " ".join(self.said) or "No result of the failing run was sound, so there was nothing to compare with."
        )

    def _narrow(self) -> str:
        return self.fault.view.dtype if self.fault.view else self.setup.narrowest

    def _shadow(self) -> Trace | None:
        shadow = self.setup.shadow(self._narrow())
        return None if shadow is None or shadow.raised else shadow

    def _only_gradients_fail(self) -> bool:
        return all(each.kind == "gradient" for each in self.setup.trace.failures)

    def _compare_sound_outputs(self) -> None:
        got, before = float_outputs(self.trace), float_outputs(self.setup.trace)
        error = output_error(got, before)
        if error is not None and error > CLOSE and (shadow := self._shadow()):
            # An overflow can leave outputs finite and wrong. Those are no standard.
            before = [_where_they_agree(*pair) for pair in zip(before, float_outputs(shadow), strict=False)]
            error = output_error(got, before)
        self._record(error, None, "the original's finite outputs")

    def _compare_at_the_op(self) -> None:
        """With nothing sound at the outputs, the op's own sound elements are still a standard. A cap must move some."""
        view = self.fault.view
        if view and view.result is not None and not view.backward and self.fault.cause not in TOO_LARGE:
            moment = view.event.moment
            kept = self.trial.after.run(Probe(keep=frozenset({moment}), step=self.setup.trace.step)).kept.get(moment)
            if kept and kept.outputs and all(isinstance(edit, SetOperand) for edit in self.trial.edits):
                self._record(output_error(kept.outputs, view.kept[moment].outputs), None, "the op's own finite results")

    def _compare(self, got: Trace, wanted: Trace, what: str) -> None:
        if got.raised and not wanted.raised and not raised_over_a_value(got):
            self.trial.rejected = f"On the sound samples it raises: {got.raised.message}"
            return
        error, gradient_error = output_error(float_outputs(got), float_outputs(wanted)), None
        if got.gradients and wanted.gradients:
            pairs = ((got.gradients.get(name, np.zeros_like(each)), each) for name, each in wanted.gradients.items())
            gradient_error = relative_error(pairs, NEGLIGIBLE)
        self._record(error, gradient_error, what)

    def _record(self, error: float | None, gradient_error: float | None, what: str) -> None:
        trial = self.trial
        if error is None:
            return
        trial.deviation = max(trial.deviation or 0.0, error)
        moved = f"outputs differ by {number(error)}"
        if gradient_error is not None:
            trial.gradient_deviation = max(trial.gradient_deviation or 0.0, gradient_error)
            moved += f" and gradients by {number(gradient_error)}"
        same = not error and not gradient_error
        self.said.append(f"Against {what}, nothing moves." if same else f"Against {what}, {moved} (relative L2).")
        close = error <= CLOSE and (gradient_error or 0.0) <= GRADIENTS_CLOSE
        if not close and (trial.rule.kind == "guard" or error > WRONG or (gradient_error or 0.0) > GRADIENTS_WRONG):
            trial.rejected = self.said[-1]
        elif not close:
            trial.flaws.append(moved)

    def _check_products(self) -> None:
        trial, trace = self.trial, self.trace
        if trace.clean and any(
            each.nan for event in trace.events if event.site.kind in ops.PRODUCTS for each in event.outputs
        ):
            trial.flaws.append("a NaN still passes through a matrix product")

    def _check_side_effects(self) -> None:
        trial, trace = self.trial, self.trace
        known = {each.key for each in find_suspects(self.setup, self.setup.trace)}
        if any(each.key not in known and each.event and is_birth(each.event) for each in trial.remaining):
            trial.flaws.append("a later op fails")
        if idle := [each.name for each in trace.results if each.kind == "gradient" and not each.reading.magnitude]:
            sound = self.fault.sound.trace if self.fault.sound else self.setup.trace
            had_none = {each.name for each in sound.results if each.kind == "gradient" and not each.reading.magnitude}
            if lost := [name for name in idle if name not in had_none]:
                trial.flaws += [f"the gradient of {name} is 0" for name in lost]
        # Where a wider type shows the true result, the reader should know how far a guard is from it.
        shadow = self.setup.shadows_so_far.get(self._narrow())
        if shadow and shadow.clean and trace.clean and trial.rule.kind == "guard":
            if idle and len(idle) == sum(each.kind == "gradient" for each in trace.results):
                trial.rejected = "It makes every gradient 0, though the true ones are finite."
            elif (error := output_error(float_outputs(trace), float_outputs(shadow)) or 0.0) > WRONG:
                self.said.append(f"The whole output is {min(error, 99):.0%} from the one in {WIDER[self._narrow()]}.")


def _where_they_agree(narrow: Array, wide: Array) -> Array:
    narrow, wide = as_real(narrow), as_real(wide)
    if narrow.shape != wide.shape:
        return narrow
    with np.errstate(all="ignore"):
        return np.where(np.isclose(narrow, wide, rtol=0.05, atol=0.01), narrow, np.nan)
