"""The fixes for a guilty op, in order of preference: exact, then a wider type, then a guard."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from nanhunt import dtypes
from nanhunt.analysis.fault import Fault
from nanhunt.graph.edits import Edit
from nanhunt.repair.judging import try_candidate
from nanhunt.repair.trial import Trial
from nanhunt.repair.widening import widen
from nanhunt.rules.candidates import exact_candidates, guard_candidates, roundabout_candidates
from nanhunt.rules.rule import Candidate

MAX_EXACT, MAX_GUARDS = 12, 24
_TYPE_IS_NOT_THE_CAUSE = (
    "empty-reduction",
    "unmasked-missing-value",
    "non-finite-constant",
    "uninitialised-memory",
    "poisoned-statistics",
)


def op_trials(fault: Fault, earlier: Trial | None) -> Iterator[Iterable[Trial]]:
    """In tiers. `earlier` mended the same fault in another layer."""
    if earlier and earlier.rule.name != "widen":
        yield _in_every_layer(fault, earlier)
    exact = _trials(fault, islice(exact_candidates(fault.scene), MAX_EXACT))
    guards = _trials(fault, islice(guard_candidates(fault.scene), MAX_GUARDS)) if fault.silent is None else iter(())
    wider = iter(()) if fault.cause in _TYPE_IS_NOT_THE_CAUSE or _divides_by_a_count(fault) else widen(fault)
    # On the edge of a domain, float64 only moves the edge: the next batch lands on it again.
    on_the_edge = fault.scene.dtype == "float32" and fault.cause in (
        "outside-domain",
        "singular-gradient",
        "rejected-value",
    )
    roundabout = _trials(fault, islice(roundabout_candidates(fault.scene), MAX_EXACT))
    faithful = (exact, wider, roundabout) if fault.scene.dtype in dtypes.HALVES else (exact, roundabout, wider)
    yield from (chain(exact, roundabout), guards, wider) if on_the_edge else (chain(*faithful), guards)


def _divides_by_a_count(fault: Fault) -> bool:
    """A whole number that is 0 is 0 in every type, so the slow wide run would show nothing."""
    if fault.cause != "division-by-zero" or fault.view is None or fault.view.event.site.kind != "div":
        return False
    divisor = fault.view.event.operands.get(fault.offender or "")
    if divisor and divisor.dtype in dtypes.FLOATS and divisor.producer and divisor.producer.site.kind in ("cast", "to"):
        divisor = next(iter(divisor.producer.operands.values()), None)
    return divisor is not None and divisor.dtype.startswith(("int", "uint", "bool"))


def _trials(fault: Fault, candidates: Iterable[Candidate]) -> Iterator[Trial]:
    return (try_candidate(fault, candidate) for candidate in candidates)


def _in_every_layer(fault: Fault, earlier: Trial) -> Iterator[Trial]:
    """Each layer's NaN hides the next, so mending them one by one would take a round for each."""
    assert fault.site is not None
    graph, edits = fault.setup.graph, list[Edit]()
    ran = {event.site.id for event in fault.setup.trace.events}
    mended = earlier.fault.site.id if earlier.fault.site else None
    twins = [site for site in graph.sites if site.pattern == fault.site.pattern and site.id in ran and not site.anchor]
    candidates = guard_candidates if earlier.rule.kind == "guard" else exact_candidates
    for site in (each for each in twins if each.id != mended):
        alike = (
            each
            for each in candidates(replace(fault.scene, site=site))
            if (each.rule, each.variant) == (earlier.rule, earlier.variant)
        )
        edits += next((each.edits for each in alike), ())
    if edits:
        yield try_candidate(fault, Candidate(earlier.rule, tuple(dict.fromkeys(edits)), earlier.variant))
