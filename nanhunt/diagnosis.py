"""The way of one job, from an opened model to its report."""

from collections.abc import Sequence
from pathlib import Path

import nanhunt
from nanhunt.analysis.first_run import first_run
from nanhunt.analysis.lab import Setup
from nanhunt.findings import notices, wording
from nanhunt.findings.culprits import culprits, mismatch_culprit
from nanhunt.findings.profile import profile
from nanhunt.findings.unchecked import not_checked
from nanhunt.repair.search import Search
from nanhunt.repair.verify import save_and_verify
from nanhunt.report import Report, Run
from nanhunt.trace import Probe
from nanhunt.words import counted

_MAX_HISTORY = 500


def investigate(setup: Setup, model_name: str, folder: Path, batch_files: Sequence[Path]) -> Report:
    """Repaired files are written to `folder`."""
    lab, backend = setup.lab, setup.backend
    lab.enter("tracing")
    start = first_run(setup)
    plan = Search(start, lambda result: save_and_verify(start, result, folder, batch_files)).run()
    lab.enter("reporting")

    report = Report(verdict="failing" if plan.steps else "healthy", summary="", repair=plan.repair)
    report.culprits = culprits(plan)
    if plan.steps:
        report.summary = wording.summary(plan.steps[0].fault, len(report.culprits) - 1)
    elif backend.recorded_failure:
        report.verdict = "not_reproduced"
        report.summary = f"Not reproduced: every result of the replayed step is finite. {backend.recorded_failure}"
    else:
        report.summary = _healthy(start)
    if start.options.compare:
        _add_mismatch(report, start)
    if plan.result:
        faults = [step.fault for step in plan.steps if step.fault.site]
        explained = {fault.identity for fault in faults} | {
            link.event.site.pattern for fault in faults for link in fault.links
        }
        report.risks, report.harmless = notices.risks(plan.result, explained), notices.harmless(plan.result)
    else:
        lab.note("Risks, and faults that lie behind the one that was not repaired.")
    events = {
        step.fault.identity: step.fault.suspect.event
        for step in reversed(plan.steps)
        if step.fault.phase != "optimizer"
    }
    ranks = {
        identity: rank for rank, identity in enumerate(dict.fromkeys(step.fault.identity for step in plan.steps), 1)
    }
    report.profile = profile(
        start, plan.result if plan.steps else None, {ranks[key]: event for key, event in events.items() if event}
    )
    history = list(backend.recorded_history or (start.trace.history if start.options.steps > 1 else ()))
    report.history = history[:: -(len(history) // _MAX_HISTORY + 1)][::-1]
    unchecked = not_checked((plan.result if plan.result and plan.result.options == start.options else None) or start)
    lab.enter("reporting")
    timings = lab.timings | {"total": sum(lab.timings.values())}
    report.run = Run(
        model=model_name,
        format=backend.format,
        options=start.options.model_dump(warnings=False),
        device=backend.device,
        versions={"nanhunt": nanhunt.__version__, **backend.versions},
        timings={stage: round(seconds, 4) for stage, seconds in timings.items()},
        ops=sum(event.direction == "forward" for event in start.trace.events),
        runs=lab.runs,
        batch_size=start.batch.size,
        decisions=[*start.batch.decisions, *backend.decisions],
        not_checked=unchecked,
    )
    return report


def _healthy(setup: Setup) -> str:
    kinds = {result.kind for result in setup.trace.results}
    checked = (
        "outputs, gradients and updated weights"
        if "weight" in kinds
        else "outputs and gradients"
        if "gradient" in kinds
        else "outputs"
    )
    steps = f" over {counted(setup.options.steps, 'step')}" if setup.options.steps > 1 else ""
    return f"Nothing fails on this batch: the {checked} are finite{steps}."


def _add_mismatch(report: Report, start: Setup) -> None:
    device = start.backend.device
    trace = start.run(Probe(compare=True))
    for note in trace.not_checked:
        start.lab.note(note)
    if trace.mismatch is None:
        if device == start.options.compare:
            start.lab.note("A GPU against the CPU: compare=cpu ran both ways on the CPU.")
        return
    found = mismatch_culprit(trace.mismatch, device)
    if same := next((each for each in report.culprits if (each.op, each.name) == (found.op, found.name)), None):
        same.evidence.notes.append(f"{found.headline}. {found.explanation}")
        return
    if not report.culprits:
        report.verdict, report.summary = "failing", f"Two ways of running the model disagree: {found.headline}."
    # A kernel that gives NaN would have been blamed above. One that is merely wrong comes after what breaks the run.
    found.rank = len(report.culprits) + 1
    report.culprits.append(found)
