"""A fault in words: the symptom, a headline, and the explanation."""

import math

import numpy as np

from nanhunt import dtypes
from nanhunt.analysis import tensors, training
from nanhunt.analysis.closeup import Closeup
from nanhunt.analysis.fault import Fault
from nanhunt.distance import as_comparable, as_real, finite_range
from nanhunt.rules.causes import CAUSES
from nanhunt.trace import Result
from nanhunt.words import counted, listed, number

_HEADLINES = {
    "non-finite-input": "the input {tensor} holds {bad}",
    "uninitialised-input": "the input {tensor} looks like uninitialised memory",
    "cast-overflow": "{tensor} holds values that {dtype} cannot",
    "non-finite-weight": "the stored {tensor} holds {bad}",
    "uninitialised-weight": "the stored {tensor} looks like uninitialised memory",
    "negative-variance": "the stored variance {tensor} is negative",
    "overflow": "{op} overflowed {dtype}",
    "underflow": "the result of {op} is too small for {dtype}",
    "division-by-zero": "{op} received a divisor of 0",
    "log-of-zero": "{op} received {value}",
    "outside-domain": "{op} received {value}, outside its domain",
    "empty-reduction": "{op} had too few elements to average over",
    "fully-masked-row": "{op} received a row that is masked entirely",
    "zero-times-infinity": "{op} multiplied 0 by infinity",
    "undefined-on-infinity": "{op} made NaN of an intended infinity",
    "non-finite-constant": "{op} lets a non-finite constant into the result",
    "unmasked-missing-value": "{op} used missing values before they were masked",
    "uninitialised-memory": "memory from {op} is read before it is written",
    "undefined-result": "{op} is undefined on these operands",
    "rejected-value": "{op} refused its operand",
    "singular-gradient": "{op} received {value}, where its slope is not finite",
    "gradient-overflow": "the gradient of {op} overflowed {dtype}",
    "poisoned-statistics": "{op} overflowed its running statistics",
    "optimizer-epsilon": "{optimizer}'s eps{eps} is 0 in {dtype}",
    "update-overflow": "{optimizer}'s update overflowed {dtype}",
    "divergence": "training diverged",
}


def operand_name(view: Closeup, name: str) -> str:
    """By where it comes from: "input" and "other" would tell the reader nothing."""
    reading = view.event.operands.get(name)
    if reading and reading.origin and reading.origin.kind != "constant":
        return reading.origin.name.strip("<>")
    return f"result of {reading.producer.site.label}" if reading and reading.producer else name


def tensor_note(fault: Fault) -> str:
    return headline(fault).rpartition("` ")[2]


def symptom(fault: Fault) -> str:
    trace = fault.setup.trace
    if fault.silent is not None:
        return f"the output is finite, but {min(fault.silent, 99):.0%} off"
    if not trace.failures:
        return "the model raises an error"
    first = trace.failures[0]
    failed = [each for each in trace.failures if each.kind == first.kind]
    total = sum(each.kind == first.kind for each in trace.results)
    if first.kind != "loss" and (first.kind, total) != ("output", 1):
        return _fraction(failed, total)
    losses = [each for each in trace.failures if each.kind == "loss" and fault.setup.options.needs_target]
    shown = losses[0] if losses else first  # the person saw the loss, if they named one
    scalar = math.prod(shown.reading.shape) == 1
    noun = "loss" if fault.setup.backend.recorded_failure else shown.kind
    value = "NaN" if shown.reading.nan else "infinite" if scalar else "Inf"
    return f"the {noun} {'is' if scalar else 'holds'} {value}"


def _fraction(failed: list[Result], total: int) -> str:
    kinds = " or ".join(sorted({"NaN" if each.reading.nan else "infinite" for each in failed}))
    after = {"weight": " after the update", "buffer": " after the forward pass"}.get(failed[0].kind, "")
    return f"{len(failed)} of {counted(total, failed[0].kind)} {'is' if len(failed) == 1 else 'are'} {kinds}{after}"


def summary(fault: Fault, more: int) -> str:
    trace, text = fault.setup.trace, symptom(fault)
    if trace.failures and trace.failures[0].kind == "gradient":
        scalar = math.prod(trace.results[0].reading.shape) == 1
        text = f"the {'loss' if scalar or fault.setup.options.loss != 'auto' else 'output'} is finite, but {text}"
    if trace.step:
        text = f"at step {trace.step}, {text}"
    others = f", and {counted(more, 'more fault')} {'lies' if more == 1 else 'lie'} behind it" if more else ""
    return f"{text[0].upper()}{text[1:]}: {headline(fault)}{others}."


def headline(fault: Fault) -> str:
    options, suspect = fault.setup.options, fault.suspect
    reading = suspect.reading or (suspect.event.outputs[0] if suspect.event and suspect.event.outputs else None)
    template = _HEADLINES[fault.cause]
    value = _offending_value(fault)
    if value is None and "{value}" in template:
        template = (
            "the gradient of {op} is undefined here" if fault.phase == "backward" else _HEADLINES["undefined-result"]
        )
    return template.format(
        op=suspect.event.site.label if suspect.event else "",
        tensor=f"`{tensors.display_name(fault.setup, suspect.origin)}`" if suspect.origin else "",
        bad="NaN" if reading and reading.nan else "Inf",
        dtype=fault.view.dtype if fault.view else reading and reading.dtype,
        value=value,
        optimizer=options.optimizer,
        eps="" if options.eps == 0 else f" of {number(options.eps or training.DEFAULT_EPS)}",
    )


def explanation(fault: Fault) -> str:
    """What was measured, then what that means unless it is plain already, then what to do."""
    cause = CAUSES[fault.cause]
    if fault.phase in ("input", "weights"):
        return " ".join([*_about_tensor(fault), cause.advice])
    if fault.phase == "optimizer":
        return " ".join(filter(None, [*_about_steps(fault), cause.advice or cause.meaning]))
    upstream = [f"`{link.event.site.label}`{_at(link.event.site.module)} {link.note}" for link in fault.links]
    plain = fault.cause in ("overflow", "rejected-value") or (
        upstream and fault.cause in ("division-by-zero", "log-of-zero")
    )
    parts = [
        "" if plain else cause.meaning,
        *_about_op(fault),
        f"Upstream, {listed(upstream)}." if upstream else "",
        cause.advice,
    ]
    return " ".join(filter(None, parts))


def _offending_value(fault: Fault) -> str | None:
    view = fault.view
    if view is None or fault.offender not in view.floats:
        return None
    values = view.at_fault(view.floats[fault.offender])
    # An opaque op, such as an SVD, may fail over the whole operand and not over one value.
    if values is None or not values.size or (view.event.site.meaning is None and np.ptp(values)):
        return None
    worst = float(values[np.argmax(np.abs(values))])
    return f"{worst:.9g}" if 0 < abs(abs(worst) - 1) < 1e-3 else number(worst)


def _about_op(fault: Fault) -> list[str]:
    view, trace = fault.view, fault.setup.trace
    assert view is not None
    op, sentences = view.event.site.label, []
    if fault.cause == "rejected-value" and trace.raised:
        return [f"`{op}` raised: {trace.raised.message}"]
    operand = view.operands.get(fault.offender or next(iter(view.operands), ""))
    epsilon = view.operands.get("eps", view.operands.get("epsilon"))
    if (
        fault.cause == "undefined-result"
        and isinstance(epsilon, float)
        and epsilon < dtypes.limits(view.dtype).smallest
    ):
        sentences.append(f"Its epsilon is 0 in {view.dtype}, so it divides by 0 wherever the values do not vary.")
    if fault.cause in ("overflow", "gradient-overflow") and isinstance(operand, np.ndarray):
        low, high = finite_range(as_comparable(operand)) or (0.0, 0.0)
        size = max(high, -low)
        given = f"received values {f'up to {number(high)}' if high >= -low else f'down to {number(low)}'}, and its"
        constants = [each for each in view.operands.values() if isinstance(each, float) and size < abs(each) < math.inf]
        if constants:
            given = f"was given the constant {number(max(constants, key=abs))}, and its"
        limit = f"{number(dtypes.limits(view.dtype).largest)}, the most that {view.dtype} holds"
        sentences.append(f"`{op}` {given} {'gradient' if view.backward else 'result'} passed {limit}.")
    if view.bad is not None and view.bad.size > 1 and view.bad.any():
        what = f"the gradient that `{op}` passes back" if view.backward else f"`{op}`'s result"
        sentences.append(f"Of the {view.bad.size:,} elements of {what}, {np.count_nonzero(view.bad):,} failed.")
    if fault.silent is not None:
        sentences.append("Later ops turn that into ordinary numbers, so only a run in a wider type shows the error.")
    elif fault.phase == "forward" and trace.failures and trace.failures[0].kind == "gradient":
        sentences.append("The forward pass hides this, but backward multiplies by the saved value, and 0 × inf is NaN.")
    return sentences


def _at(module: str | None) -> str:
    return f" in `{module}`" if module else ""


def _about_tensor(fault: Fault) -> list[str]:
    origin, reading = fault.suspect.origin, fault.suspect.reading
    assert origin is not None and reading is not None
    array = fault.setup.batch.overflowed.get(origin.name) if origin.kind == "input" else None
    array = tensors.array_of(fault.setup, origin) if array is None else array
    real, name = as_real(array), tensors.display_name(fault.setup, origin)
    largest = number(float(np.abs(real[np.isfinite(real)]).max(initial=0)))
    if fault.cause.startswith("uninitialised"):
        return [f"`{name}` has {int(tensors.subnormal(array).sum()):,} subnormal values beside others up to {largest}."]
    if fault.cause == "negative-variance":
        return [f"`{name}` goes down to {number(reading.low)}."]
    if fault.cause == "cast-overflow":
        return [
            f"`{name}` reaches {largest}, and {reading.dtype} ends at {number(dtypes.limits(reading.dtype).largest)}."
        ]
    found = [
        f"{amount:,} {what}"
        for what, amount in (("NaN", np.isnan(real).sum()), ("Inf", np.isinf(real).sum()))
        if amount
    ]
    return [f"`{name}` has {listed(found)} among its {counted(real.size, 'value')}."]


def _about_steps(fault: Fault) -> list[str]:
    trace, event = fault.setup.trace, fault.suspect.event
    if fault.cause != "divergence":
        gradient = event.operands["grad"].magnitude if event else math.nan
        return [
            f"The update of `{event and event.site.name}` failed first, from gradients of at most {number(gradient)}."
        ]
    history, grew = fault.setup.backend.recorded_history or trace.history, []
    for field, noun in (
        ("loss", "the loss"),
        ("gradient_norm", "the gradient norm"),
        ("largest_weight", "the largest weight"),
    ):
        values = training.finite_values(history, field)
        if len(values) > 1 and max(values) > 2 * abs(values[0]):
            grew.append(f"{noun} from {number(values[0])} to {number(max(values))}")
    rate = f" at a learning rate of {number(history[-1].lr)}" if history[-1].lr else ""
    ending = f" Then `{event.site.label}`{_at(event.site.module)} failed, which is incidental." if event else ""
    return [f"Over {counted(len(history) - 1, 'step')}{rate}, these grew: {listed(grew)}.{ending}"]
