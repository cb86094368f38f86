"""What a verdict does not cover."""

from nanhunt import dtypes
from nanhunt.analysis.lab import Setup
from nanhunt.words import counted, listed


def not_checked(setup: Setup) -> list[str]:
    trace, options = setup.trace, setup.options
    notes = [*setup.backend.not_checked, *trace.not_checked, *setup.lab.not_checked]
    ran = {event.site.id for event in trace.events}
    idle = [
        site
        for site in setup.graph.sites
        if site.scope and not site.plumbing and site.id not in ran and not site.anchor
    ]
    if idle and not trace.raised:
        places = dict.fromkeys(f"`{site.module or site.name}`" for site in idle)
        notes.append(f"{counted(len(idle), 'op')} in branches that this batch did not take, in {listed(places, 4)}.")
    if not setup.backend.not_checked or options.loss != "none":
        differentiated = any(result.kind == "gradient" for result in trace.results)
        if options.loss == "none" or (trace.clean and not differentiated):
            notes.append("Gradients: only the forward pass was run.")
        elif not options.optimizer and differentiated:
            notes.append("The optimizer's update: no optimizer was named.")
    if setup.narrowest not in dtypes.HALVES:
        notes.append("Half precision, and underflows that leave the output finite. Try precision=fp16 if you use it.")
    elif setup.backend.device == "cpu":
        notes.append(
            "A GPU's own half-precision kernels: products were computed in float32 and rounded, as tensor cores do."
        )
    return list(dict.fromkeys([*notes, "Other batches."]))
