"""The fp16 repair of flan-t5-small's encoder, whose activations pass 65504."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

import nanhunt
from benchmarks import engine, models, onnx_peers, torch_peers
from benchmarks.cache import Case, Files
from benchmarks.measure import timed
from benchmarks.table import Job, Row, Settings, at_most, each_case

TOLERANCE = 0.01
MAX_WIDENED = 0.25


def repair(settings: Settings) -> Iterator[Job]:
    cases = (case for case in models.T5_ENCODERS if case.format == "onnx" or not settings.quick)
    return each_case(_repair, cases, settings)


def _repair(case: Case, settings: Settings) -> list[Row]:
    files, device, is_onnx = case.files(), settings.device, case.format == "onnx"
    engine.import_for(files)
    step = onnx_peers.load_step(files, device) if is_onnx else torch_peers.load_step(files, device, backward=False)
    expected = _output(files, device, "model")
    with TemporaryDirectory() as out:
        runs, figures, report = engine.repair_in_steps(
            lambda: nanhunt.diagnose(files.model, files.batch, out=out, device=device, precision="fp16", loss="none"),
            step,
            settings.rounds(1),
            device,
        )
        repaired = files._replace(model=Path(out, engine.require_repair(report)))
        # An ONNX repair is saved already converted.
        error = _error(_output(repaired, device, "model" if is_onnx else "fp16"), expected)
    chosen = (culprit.fixes[0] for culprit in report.culprits if culprit.fixes)
    wide, nodes = len({node for fix in chosen if fix.keep_wide for node in fix.keep_wide.nodes}), report.run.ops
    peer_time, peer_error = _auto_mixed_precision(files, device, expected) if is_onnx else ("", "")
    return [
        Row("fp16 repair: error against fp32", f"{error:.2%}", f"≤ {TOLERANCE:.0%}", error <= TOLERANCE, peer_error),
        Row(
            "fp16 repair: nodes kept in fp32",
            f"{wide / nodes:.0%} ({wide} of {nodes})",
            f"≤ {MAX_WIDENED:.0%}",
            wide <= MAX_WIDENED * nodes,
        ),
        at_most("fp16 repair, in plain fp32 forward runs", runs, 50, figures, peer_time),
    ]


def _auto_mixed_precision(files: Files, device: str, expected: np.ndarray) -> tuple[str, str]:
    """Its time and its result's error, in words. It is held to the same tolerance."""
    given, inputs = onnx_peers.folded(files.model), files.arrays()
    seconds, model = timed(
        lambda: onnx_peers.auto_mixed_precision(given, inputs, lambda wide, mix: _error(mix[0], wide[0]) <= TOLERANCE)
    )
    with TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "mixed.onnx"))
        error = _error(_output(files._replace(model=path), device, "model"), expected)
    return f"`auto_mixed_precision` {seconds:.1f} s", f"`auto_mixed_precision` {error:.2%} in true fp16"


def _output(files: Files, device: str, precision: str) -> np.ndarray:
    """By nanhunt's executor, which rounds every op's result. ONNX Runtime's CPU session would hide the overflow."""
    return engine.load_tracer(files, device, precision=precision, loss="none")().outputs[0]


def _error(output: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2."""
    return float(np.linalg.norm(output.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64)))
