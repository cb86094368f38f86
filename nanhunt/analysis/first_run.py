"""Gets a model and its batch to run at all, or says why they do not."""

from dataclasses import replace

from nanhunt import dtypes
from nanhunt.analysis.births import raised_over_a_value
from nanhunt.analysis.lab import Setup
from nanhunt.errors import BadInput
from nanhunt.graph import vocabulary as ops
from nanhunt.graph.edits import SetOperand
from nanhunt.graph.expr import Ref
from nanhunt.graph.model import LOSS
from nanhunt.words import listed

_MAX_CASTS = 60


def first_run(setup: Setup) -> Setup:
    """The setup that the diagnosis starts from. Its trace is clean, or fails over numbers."""
    setup = _with_baked_types_cast(setup)
    if _runs(setup):
        return setup
    raised = setup.trace.raised
    assert raised is not None
    if raised.direction == "forward":
        declared = all(spec.dtype for spec in setup.backend.signature.inputs)
        for batch in () if declared else setup.batch.other_readings(setup.backend.signature.float_dtype or "float32"):
            if _runs(other := setup.but(batch=batch)):
                return other
        raise _does_not_fit(setup)
    if raised.direction == "backward" and setup.options.loss == "auto" and not setup.options.optimizer:
        setup.lab.note(f"Gradients: the model runs forward only, since backward raises: {raised.message}")
        return setup.but(options=setup.options.model_copy(update={"loss": "none"}))
    stage = "backward pass" if raised.direction == "backward" else "optimizer"
    raise BadInput(
        f"The {stage} raises an error that is not about numbers: {raised.message}",
        "Use loss=none to check the forward pass alone.",
    )


def _runs(setup: Setup) -> bool:
    return setup.trace.raised is None or raised_over_a_value(setup.trace)


def _with_baked_types_cast(setup: Setup) -> Setup:
    """A trace or an export has its casts baked in, so in another precision some ops meet operands of two types."""
    wanted = dtypes.OF_PRECISION.get(setup.options.precision)
    for _ in range(_MAX_CASTS if wanted else 0):
        event = None if _runs(setup) or setup.trace.raised is None else setup.trace.raised.event
        types = (
            {name: each.dtype for name, each in event.operands.items() if each.dtype in dtypes.FLOATS and each.shape}
            if event
            else {}
        )
        like = next((name for name, dtype in types.items() if dtype == wanted), None)
        if event is None or like is None or len(set(types.values())) < 2 or event.site.id == LOSS:
            break
        others = [name for name, dtype in types.items() if dtype != wanted]
        edits = [
            SetOperand(site.id, name, ops.cast_like(site.operands[name], site.operands[like]))
            for site in setup.graph.sites
            if site.pattern == event.site.pattern
            for name in others
            if isinstance(site.operands.get(name), Ref) and isinstance(site.operands.get(like), Ref)
        ]
        if not edits:
            break
        note = (
            f"The graph has other types baked in. They were kept, and cast to {wanted} where an op takes only one type."
        )
        setup = setup.edited(edits).but(
            batch=replace(setup.batch, decisions=tuple(dict.fromkeys([*setup.batch.decisions, note])))
        )
    return setup


def _does_not_fit(setup: Setup) -> BadInput:
    raised = setup.trace.raised
    assert raised is not None
    site = raised.event.site if raised.event else None
    arrays = setup.batch.inputs | ({} if setup.batch.target is None else {setup.batch.target_name: setup.batch.target})
    shapes = listed([f"{name} is {array.dtype.name} of shape {array.shape}" for name, array in arrays.items()])
    if site and site.id == LOSS:
        return BadInput(
            f"The loss {setup.options.loss} cannot take the model's output and the target: {raised.message}",
            f"Check the loss and target options: {shapes}.",
        )
    where = f" at {site.label}" + (f" in {site.module}" if site.module else "") if site else ""
    return BadInput(
        f"The model does not run on this batch. It raises{where}: {raised.message.rstrip('.')}.",
        f"Check the inputs' shapes, types and order: {shapes}.",
    )
