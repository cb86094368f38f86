"""The phrases that all renderings share. They are plain text: each rendering escapes them in its own way."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from nanhunt.report import Culprit, Fix, Hop, Notice, Place, Repair, Report, Run, Values
from nanhunt.words import counted as counted  # the templates reach it through this module

FailOn = Literal["failing", "risk"]

VERDICTS = {"failing": "Failing", "healthy": "Healthy", "not_reproduced": "Not reproduced"}
PHASES = {
    "input": "input batch",
    "weights": "weights",
    "forward": "forward pass",
    "backward": "backward pass",
    "optimizer": "update",
}
ROLES = {"cause": "cause", "birth": "born here", "carrier": "passed on", "symptom": "symptom"}
KINDS = {
    "exact": "The same mathematics, computed safely.",
    "precision": "The same formula, in a wider type.",
    "guard": "Changes the result near the bad value. Check that this suits your model.",
    "data": "Changes the data, not the code.",
    "config": "Changes a training setting, not the code.",
}

# Controls, overrides of the writing direction, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal or break a parser."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    if 10**digits <= abs(value) < 1e6 and digits > 2:  # 65504, not 6.55e+04
        return f"{value:.0f}"
    rounded = f"{value:.{digits}g}"
    # 1.0000001 breaks acos and 1 does not, so rounding must not hide the difference.
    return f"{value:.9g}" if digits > 3 and rounded in ("1", "-1") else rounded


def listed(items: Sequence[object], most: int = 12) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def subject(place: Place) -> str:
    """The op without its namespace and overload, or else the tensor."""
    if place.op:
        return re.sub(r"^(aten|prim)(::|\.)(\w+)(\.\w+)?$", r"\3", place.op)
    return place.name or place.module or ""


def file_line(place: Place) -> str:
    if place.source is None:
        return ""
    file = re.split(r"[/\\]", place.source.file)[-1]
    return f"{file}:{place.source.line}"


def location(place: Place) -> str:
    """Such as 'loss.py:21 in criterion'. The node's name stands in where there is no line."""
    spot = file_line(place) or place.name or subject(place)
    return f"{spot} in {place.module}" if spot and place.module and place.module != spot else spot


def whereabouts(culprit: Culprit) -> str:
    parts = [location(culprit), PHASES[culprit.phase]]
    if culprit.evidence.step is not None:
        parts.append(f"step {culprit.evidence.step}")
    if culprit.evidence.turn is not None:
        parts.append(f"turn {culprit.evidence.turn} of the loop")
    return ", ".join(filter(None, parts))


def headline(culprit: Culprit) -> str:
    return culprit.headline or subject(culprit) or culprit.cause


def rows(culprit: Culprit, run: Run) -> str:
    if not culprit.rows:
        return ""
    text = listed(culprit.rows) + (f" (of {run.batch_size:,}, from 0)" if run.batch_size else "")
    return f"{text}; ids {listed(culprit.sample_ids)}" if culprit.sample_ids else text


def failing_samples(culprit: Culprit, run: Run) -> str:
    """Such as '2 of 8 samples fail: rows 2, 5'."""
    failing = culprit.rows or []
    share = f"{len(failing):,} of {run.batch_size:,} samples" if run.batch_size else counted(len(failing), "sample")
    return f"{share} {'fails: row' if len(failing) == 1 else 'fail: rows'} {listed(failing)}"


def tensor_type(values: Values) -> str:
    return f"{values.dtype}[{', '.join(map(str, values.shape))}]"


def contents(values: Values) -> list[str]:
    """The finite range, then the counts of NaN and Inf."""
    parts = []
    if values.min is not None and values.max is not None:
        low, high = number(values.min), number(values.max)
        parts.append(low if low == high else f"{low} to {high}")
    return parts + [f"{count:,} {kind}" for kind, count in (("NaN", values.nan), ("Inf", values.inf)) if count]


def at_fault(values: Values) -> str:
    return ", ".join(dict.fromkeys(map(number, values.at_fault)))


def direction(hop: Hop) -> str:
    return f"({hop.direction})" if hop.direction != "forward" and hop.op else ""


def path(hops: Sequence[Hop]) -> str:
    steps = []
    for hop in hops:
        if hop.skipped:
            steps.append(f"({counted(hop.skipped, 'op')})")
        steps.append(" ".join(filter(None, [subject(hop), direction(hop), hop.note])))
    return " → ".join(steps)


def standing(fix: Fix) -> str:
    """Such as 'verified, guard, output moves by 1e-06'."""
    return ", ".join(["verified" if fix.verified else "not verified", fix.kind, *movements(fix)])


def what_was_run(fix: Fix) -> str:
    edits_code = fix.kind not in ("data", "config")
    return "What was run is this edit to the graph, not the source text." if fix.verified and edits_code else ""


def movements(fix: Fix) -> list[str]:
    measured = (("output", "moves", fix.deviation), ("gradients", "move", fix.gradient_deviation))
    return [
        f"{what} {moves} by {number(deviation, 2)}" if deviation else f"{what} unchanged"
        for what, moves, deviation in measured
        if deviation is not None
    ]


def facts(culprit: Culprit, run: Run) -> list[tuple[str, str]]:
    """The evidence as labelled lines."""
    evidence = culprit.evidence
    tensors = [("in", values) for values in evidence.operands]
    tensors += [("out", evidence.result)] if evidence.result else []
    lines = [(role, _tensor(values)) for role, values in tensors]
    lines += [("rows", rows(culprit, run)), ("path", path(evidence.path)), ("also at", listed(evidence.also_at, 4))]
    lines += [("note", note) for note in evidence.notes]
    return [(label, text) for label, text in lines if text]


def _tensor(values: Values) -> str:
    text = f"{values.name}, {tensor_type(values)}: {', '.join(contents(values))}"
    return f"{text}; at the fault {at_fault(values)}" if values.at_fault else text


def finding(culprit: Culprit, run: Run) -> str:
    """One culprit in full, for formats that take a block of plain text."""
    lines = [f"{headline(culprit)} ({whereabouts(culprit)})", culprit.explanation]
    lines += [f"{label}: {text}" for label, text in facts(culprit, run)]
    lines = [one_line(line) for line in lines]
    for fix in culprit.fixes[:1]:
        lines += [one_line(f"fix ({standing(fix)}): {fix.title}"), printable(fix.snippet)]
    return "\n".join(lines)


def notice(item: Notice) -> str:
    where = ", ".join(filter(None, [location(item), counted(item.count, "op") if item.count > 1 else ""]))
    return f"{item.message} ({where})" if where else item.message


def repaired_files(repair: Repair | None) -> list[tuple[str, str]]:
    """Each file's name, and what it is."""
    if repair is None:
        return []
    files = [(repair.model, "repaired model"), (repair.batch, "repaired batch")]
    files += [(name, "keep beside the model") for name in repair.extra_files]
    return [(name, what) for name, what in files if name]


def repaired_options(repair: Repair | None) -> str:
    options = repair.options if repair and repair.options else {}
    return ", ".join(f"{name}={value}" for name, value in options.items())


def outcome(report: Report) -> str:
    """Whether there is a repair, in a sentence; nothing if none is needed."""
    if report.verdict != "failing":
        return ""
    if report.repair is None:
        return "No repair of the whole run was verified."
    changes = [name for name, _ in repaired_files(report.repair)] + [repaired_options(report.repair)]
    return f"Repaired: it runs clean with {', '.join(filter(None, changes))}."


def setting(run: Run) -> list[str]:
    """The format, and the options that most shape a verdict, where they were chosen."""
    chosen = {name: run.options.get(name) for name in ("precision", "loss", "optimizer", "compare")}
    named = [f"{name}={value}" for name, value in chosen.items() if value not in (None, "auto", "model")]
    return [part for part in (run.format, *named, run.device) if part]


def effort(run: Run) -> str:
    """Such as '412 ops traced on cpu, 6 runs'."""
    return f"{counted(run.ops, 'op')} traced on {run.device}, {counted(run.runs, 'run')}"


def seconds(run: Run) -> float:
    return run.timings.get("total", sum(run.timings.values()))
