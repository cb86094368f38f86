"""Judge a case, a blame and a repair without nanhunt. Each check returns what is wrong, or None."""

import linecache
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves

SILENT_ERROR = 0.1  # a finite output this far from the fp32 one is a failure
REPAIRED_PART = {"input": "batch", "optimizer": "options"}  # every other phase is repaired in the model


def case_fault(case, upload):
    """Whether the case is what its answer says."""
    symptom, answer, twin = _symptom(upload), case.answer, case.twin()
    if answer is None:
        return symptom and f"the healthy model fails: {symptom}"
    if not symptom:
        return "the case does not fail"
    if twin is None and answer.phase != "input":
        return "the case has no twin"
    if twin and (symptom := _symptom(twin)):
        return f"the twin fails: {symptom}"
    if not answer.rows:
        return None
    sound = _without(upload, answer)
    if symptom := _symptom(sound):
        return f"it fails without rows {answer.rows}: {symptom}"
    if innocent := [row for row in answer.rows if not _symptom(_without(upload, answer, keep=row))]:
        return f"rows {innocent} do not fail"
    return twin and _difference(_without(twin, answer).run(), sound.run(), case, "on sound samples the twin's")


def blame_fault(case, report):
    answer = case.answer
    if report.verdict != "failing" or not report.culprits:
        return f"called {report.verdict} with no culprit: {report.summary}"
    top = report.culprits[0]
    place = f"{top.module or ''} {top.name or ''}".strip()
    # A trace holds no text, and a right text with a wrong number would mislead, so read the line that is named.
    line = top.source and linecache.getline(str(Path(__file__).with_name(Path(top.source.file).name)), top.source.line)
    checks = [
        ("phase", top.phase, answer.phase, top.phase == answer.phase),
        ("op", top.op, answer.ops, _bare(top.op or "") in map(_bare, answer.ops.split())),
        ("place", place, answer.place, answer.place in place),
        ("line", line and line.strip(), answer.line, answer.line in (line or "")),
        ("rows", top.rows, answer.rows, tuple(sorted(top.rows or ())) == answer.rows),
    ]
    wrong = [f"{what} is {got!r}, not {right!r}" for what, got, right, holds in checks if right and not holds]
    return f"{'; '.join(wrong)} ({report.summary})" if wrong else None


def repair_fault(case, upload, report, out):
    repair = report.repair
    changed = [part for part in ("model", "batch", "options") if repair and getattr(repair, part)]
    if not changed:
        refused = [f"{trial.rule}: {trial.reason}" for culprit in report.culprits for trial in culprit.failed_trials]
        return f"none offered; tried {refused}"
    allowed = "options" if "loss_scale" in case.cure else REPAIRED_PART.get(case.answer.phase, "model")
    if changed != [allowed]:
        return f"changes {changed}, not the {allowed} alone"
    if allowed == "model":
        fixed, check = replace(upload, model_path=out / repair.model), _model_fault
    elif allowed == "batch":
        fixed, check = replace(upload, batch=_read_batch(out / repair.batch, upload.batch)), _batch_fault
    else:
        fixed, check = replace(upload, options=upload.options | repair.options), _options_fault
    result = fixed.run()
    return f"still fails: {result.symptom}" if result.symptom else check(case, upload, fixed, result)


def _model_fault(case, upload, fixed, result):
    if re.search(r"\bnanhunt(::|\.)\w+(\.default)?\(", _program(fixed.load())):
        return "the repaired model calls an op of nanhunt's"
    answer, twin = case.answer, case.twin()
    right = twin.run()
    if fault := _weights_fault(upload.weights(), fixed.weights(), twin.weights()):
        return fault
    if lost := [name for name in right.gradients if name not in result.gradients]:
        return f"leaves {lost} without a gradient"
    if answer.rows:
        before, after = _without(upload, answer).run(), _without(fixed, answer).run()
        if fault := _difference(after, before, case, "on sound samples the repaired"):
            return fault
    if answer.exact:
        return _difference(result, right, case, "against the twin the repaired")
    for index, before in upload.run().outputs.items():  # a guard must leave alone what the twin leaves alone
        sound = torch.isclose(before, right.outputs[index], rtol=1e-3, atol=1e-3)
        if not torch.allclose(result.outputs[index][sound], before[sound], rtol=0.05, atol=0.05):
            return f"moves sound elements of output {index}"
    return None


def _program(model):
    return str(model.inlined_graph) if isinstance(model, torch.jit.ScriptModule) else getattr(model, "code", "")


def _weights_fault(before, after, twin):
    for name, old in before.items():
        if old.numel() == 1 or not old.is_floating_point():
            continue
        if name not in after:
            return f"loses the weight {name}"
        sound = old == twin.get(name, old)
        if not torch.allclose(after[name][sound].float(), old[sound].float(), rtol=1e-3, atol=1e-6):
            return f"changes sound values in {name}"
    return None


def _batch_fault(case, upload, fixed, result):
    before, after = _samples(upload.batch), _samples(fixed.batch)
    if not case.answer.rows:
        return None if len(after) == len(before) else "drops samples, though all are bad"
    lost = [row for row, sample in enumerate(before) if row not in case.answer.rows and sample not in after]
    return f"drops or changes the sound rows {lost}" if lost else None


def _options_fault(case, upload, fixed, result):
    allowed = {"lr", "eps", *case.cure} | (
        {"precision"} if case.options.get("precision") in ("fp16", "bf16") else set()
    )
    if others := {name for name, value in fixed.options.items() if value != case.options.get(name)} - allowed:
        return f"changes {sorted(others)}, where only {sorted(allowed)} may change"
    if "optimizer" not in case.options:
        return _difference(result, case.twin().run(), case, "against the twin the repaired")
    fall, possible = (run.losses[0] - run.losses[-1] for run in (result, case.twin().run()))
    return None if fall > 0.1 * possible else f"the loss falls by {fall:.2g}, where the twin's falls by {possible:.2g}"


def _symptom(upload):
    result = upload.run()
    if result.symptom or "16" not in upload.options.get("precision", ""):
        return result.symptom
    error = _distance(result.outputs, replace(upload, options=upload.options | {"precision": "fp32"}).run().outputs)
    return f"the output is {error:.0%} from the fp32 one" if error > SILENT_ERROR else None


def _without(upload, answer, keep=None):
    bad = {*answer.rows, *answer.later_rows}
    return upload.overwritten(bad - {keep}, sound=min(set(range(len(bad) + 1)) - bad))


def _difference(got, right, case, subject):
    if got.symptom:
        return f"{subject} run fails: {got.symptom}"
    limit = 0.05 if "precision" in case.options else 0.01
    for part in ("outputs", "gradients"):
        if not (error := _distance(getattr(got, part), getattr(right, part))) <= limit:
            return f"{subject} {part} differ by {error:.2g}"
    return None


def _distance(got, right):
    """Relative L2 over all the tensors together."""
    error = sum(float((got.get(name, 0) - value.double()).square().sum()) for name, value in right.items())
    return (error / max(sum(float(value.double().square().sum()) for value in right.values()), 1e-30)) ** 0.5


def _bare(op):
    """'aten::log_', 'aten.log.default' and 'Log' are all 'log'."""
    return re.sub(r"^aten(::|\.)", "", op).split(".")[0].replace("_", "").lower()


def _samples(batch):
    return list(zip(*(value.tolist() for value in tree_leaves(batch)), strict=True))


def _read_batch(path, like):
    readers = {".npz": np.load, ".pt": torch.load, ".safetensors": safetensors.torch.load_file}
    entries = readers[path.suffix](path)
    return {name: torch.as_tensor(entries[name]) for name in like}
