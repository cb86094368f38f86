"""One culprit for each cause, with its fixes and the trials that failed."""

from collections import defaultdict
from collections.abc import Sequence

from nanhunt.analysis import tensors
from nanhunt.analysis.fault import Fault
from nanhunt.findings import wording
from nanhunt.findings.evidence import evidence, place
from nanhunt.graph.edits import Widen
from nanhunt.repair.search import Plan, Step
from nanhunt.repair.trial import Trial
from nanhunt.report import Culprit, Evidence, Fix, Handover, Hop, StepRecord
from nanhunt.report import Trial as FailedTrial
from nanhunt.rules.catalogue import RULES
from nanhunt.rules.causes import CAUSES
from nanhunt.snippets.lifting import general_snippet
from nanhunt.snippets.patching import patch
from nanhunt.trace import Mismatch
from nanhunt.words import listed, number

_MAX_FAILED = 20
_REMOVE_FIRST = (
    "To leave such samples out, remove them before the forward pass: masking their loss afterwards still gives NaN "
    "gradients. Under DDP every rank must still call backward, so do not skip the step on one rank alone."
)


def culprits(plan: Plan) -> list[Culprit]:
    groups: dict[object, list[Step]] = defaultdict(list)
    for step in plan.steps:
        groups[step.fault.identity].append(step)
    return [_culprit(rank, steps, plan) for rank, steps in enumerate(groups.values(), 1)]


def mismatch_culprit(mismatch: Mismatch, device: str) -> Culprit:
    how = (
        "only one of them is finite"
        if mismatch.error == float("inf")
        else f"they differ by {number(mismatch.error)} (relative L2)"
    )
    headline = f"{mismatch.site.label} gives other results on {device} than on {mismatch.second}"
    cause, where = CAUSES["runtime-mismatch"], place(mismatch.site)
    path = [Hop.model_validate({"role": "birth", "direction": mismatch.direction, "note": how, **where})]
    explanation = (
        f"This is the first op at which the two part: {' '.join(filter(None, [how, mismatch.detail]))}. {cause.advice}"
    )
    found = {
        "rank": 1,
        "phase": mismatch.direction,
        "cause": "runtime-mismatch",
        "headline": headline,
        "explanation": explanation,
    }
    return Culprit.model_validate(found | where | {"evidence": Evidence(path=path)})


def _culprit(rank: int, steps: list[Step], plan: Plan) -> Culprit:
    fault = steps[0].fault
    setup, origin = fault.setup, fault.suspect.origin
    where: dict[str, object] = {}
    if fault.site:
        where = place(setup.backend.graph.by_id.get(fault.site.anchor or "", fault.site))
    elif origin and fault.phase != "optimizer":
        module = origin.name.rpartition(".")[0] if fault.phase == "weights" else None
        where = {"name": tensors.display_name(setup, origin), "module": module or None}
    else:
        where = {"name": setup.options.optimizer}
    culprit = Culprit.model_validate(
        {"rank": rank, "phase": fault.phase, "cause": fault.cause, "headline": wording.headline(fault), **where}
        | {"explanation": wording.explanation(fault), "evidence": evidence(fault, [step.fault for step in steps[1:]])}
    )
    if fault.rows:
        culprit.rows = [setup.rows[row] if setup.rows else row for row in fault.rows]
        ids = setup.batch.sample_ids
        culprit.sample_ids = [ids[row] for row in culprit.rows] if ids and len(ids) > max(culprit.rows) else None
        faithful = plan.repair and all(step.chosen is None or step.chosen.rule.kind != "guard" for step in steps)
        if fault.phase != "input" and setup.options.loss != "none" and not faithful:
            culprit.evidence.notes.append(_REMOVE_FIRST)
    chosen = {step.chosen.rule: step.chosen for step in reversed(steps) if step.chosen}
    culprit.fixes = [_fix(trial, plan.unverified) for trial in reversed(chosen.values())]
    if not chosen and plan.result:
        culprit.evidence.notes.append("The fix of a later culprit mends this one too.")
    if fault.phase == "optimizer":  # a trial of options is the whole of such a repair, so the others are verified too
        culprit.fixes += [
            _fix(trial, plan.unverified) for trial in steps[0].tried if not trial.rejected and trial.rule not in chosen
        ]
    if fault.cause == "divergence" and not steps[0].tried and setup.backend.recorded_history:
        culprit.fixes.append(_resume_earlier(setup.backend.recorded_history))
    failed = {(each.rule.name, each.rejected): each for step in steps for each in step.tried if each.rejected}
    culprit.failed_trials = [
        FailedTrial(rule=name, title=each.rule.title, kind=each.rule.kind, reason=str(reason))
        for (name, reason), each in failed.items()
    ][:_MAX_FAILED]
    return culprit


def _resume_earlier(history: Sequence[StepRecord]) -> Fix:
    rule, rate = RULES["lower-learning-rate"], history[-1].lr
    lower = f"{rate / 10:g}" if rate else "group['lr'] / 10"
    return Fix(
        rule=rule.name,
        title=f"{rule.title}, and resume from before the loss began to climb",
        kind=rule.kind,
        snippet=f'for group in optimizer.param_groups:\n    group["lr"] = {lower}',
        verified=False,
        measured="Not run: the capture holds the weights only as they were after the damage.",
    )


def _fix(trial: Trial, unverified: str | None) -> Fix:
    fault, rule = trial.fault, trial.rule
    flaws = (
        f"But {listed(trial.flaws, 2)}."
        if trial.flaws and not unverified and rule.kind == "guard" and "gradient of" in trial.flaws[-1]
        else ""
    )
    fix = Fix(
        rule=rule.name,
        title=rule.title,
        kind=rule.kind,
        snippet=trial.snippet,
        verified=unverified is None,
        deviation=trial.deviation,
        gradient_deviation=trial.gradient_deviation,
        measured=" ".join(filter(None, [trial.measured, flaws, unverified and f"Not verified. {unverified}"])),
    )
    if not trial.snippet:
        _write_snippet(fix, trial, fault)
    return fix


def _write_snippet(fix: Fix, trial: Trial, fault: Fault) -> None:
    graph = fault.setup.graph
    assert fault.site is not None
    if patched := patch(graph, trial.edits, trial.rule, trial.variant, fault.scene.dtype):
        fix.before, fix.snippet, fix.diff = patched
    else:
        fix.before, fix.snippet = general_snippet(graph, fault.site, trial.edits)
    if isinstance(widening := trial.edits[0], Widen):
        sites = [site for site in graph.sites if site.id in widening.sites]
        computing = sum(not site.plumbing for site in graph.sites)
        fix.title = (
            f"Compute {len(sites)} of the {computing:,} ops in {widening.dtype}"
            if sites
            else f"Compute the loss in {widening.dtype}"
        )
        fix.keep_wide = Handover(
            dtype=widening.dtype,
            nodes=[site.name or site.id for site in sites],
            modules=list(dict.fromkeys(site.module for site in sites if site.module)),
            snippets=fault.setup.backend.handover(graph, widening),
        )
        if not patched:
            fix.snippet = "\n".join([fix.snippet, *list(fix.keep_wide.snippets.values())[:1]])
