"""Of several suspects that reach the symptom, the earliest that would reach it without the others."""

from bisect import bisect_left

from nanhunt.analysis.births import Suspect, find_suspects
from nanhunt.analysis.lab import Setup
from nanhunt.analysis.tensors import array_of, beyond, filled, with_array
from nanhunt.trace import Probe

_MAX_SURFACING = 4  # healing one birth uncovers those that its NaN was hiding


def first_guilty(setup: Setup, suspects: list[Suspect]) -> Suspect:
    distinct = list({each.key: None for each in suspects})
    earliest = {each.key: each for each in reversed(suspects)}
    ordered = [earliest[key] for key in distinct]

    def fails_with_first(count: int) -> bool:
        return setup.lab.out_of_time("the blame is the earliest birth, untested") or _reaches(
            setup, ordered[:count], ordered[count:]
        )

    # A NaN that reaches the symptom is never harmless. An Inf may be a mask that merely travels the same way.
    if len(ordered) == 1 or _makes_nan(ordered[0]) or fails_with_first(1):
        return ordered[0]
    return ordered[bisect_left(range(len(ordered) - 1), True, lo=1, key=lambda index: fails_with_first(index + 1))]


def _makes_nan(suspect: Suspect) -> bool:
    if suspect.reading:
        return suspect.reading.nan
    event = suspect.event
    return (
        event is not None
        and event.site.kind not in ("empty", "emptylike", "newempty")
        and any(each.nan for each in event.outputs)
    )


def _reaches(setup: Setup, left: list[Suspect], healed: list[Suspect]) -> bool:
    """Healing one alone would acquit the guilty, since in inf / inf either half still fails: so heal all the others."""
    kept = {each.key for each in left}
    sites: set[str] = set()
    for attempt in range(_MAX_SURFACING):
        for suspect in healed:
            if suspect.origin and suspect.reading:
                array = array_of(setup, suspect.origin)
                setup = with_array(setup, suspect.origin, filled(array, beyond(array, suspect.reading.dtype)))
            elif suspect.event:
                sites.add(suspect.event.site.id)
        if attempt:  # a birth that has surfaced in one layer is likely to surface in the next
            patterns = {each.event.site.pattern for each in healed if each.event and not each.origin}
            sites |= {site.id for site in setup.graph.sites if site.pattern in patterns and site.id not in kept}
        trace = setup.run(Probe(heal=frozenset((site, way) for site in sites for way in ("forward", "backward"))))
        found = find_suspects(setup, trace)
        if not any(each.key in kept for each in found):
            return False
        if not (healed := [each for each in found if each.key not in kept and each.key not in sites]):
            break
    return True
