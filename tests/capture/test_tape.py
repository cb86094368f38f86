"""A tape must compute what the step computed."""

import pytest
import torch

import nanhunt
from nanhunt.backends.tape import open_tape
from nanhunt.backends.tape.allowed import portable
from nanhunt.backends.tape.machine import Machine
from nanhunt.capture.archive import read_capture
from nanhunt.options import Options
from nanhunt.trace import Probe
from tests.capture.situations import SITUATIONS, captured


def with_gain(backend, gain):
    batch = backend.recorded_batch
    return type(batch)(batch.inputs | {"gain": batch.inputs["gain"] + gain})


@pytest.mark.parametrize("name", SITUATIONS)
def test_the_tape_fails_as_the_step_did_and_otherwise_trains_as_it_does(name, tmp_path):
    run, step, path = captured(name, tmp_path)
    capture = read_capture(path)
    backend = open_tape(path, Options())
    assert not capture.manifest.notes[bool(run.scaler) :] and backend.unverifiable is None

    trace = backend.run(backend.graph, backend.recorded_batch, backend.options, Probe())
    assert {result.kind for result in trace.failures} == {"gradient"}
    assert not [note for note in backend.not_checked if "does not match" in note]

    # With a sound gain, the eager step, the whole tape and the engine's one pass must all give the same weights.
    batch = nanhunt.restore(path, *run.watched()) | {"gain": torch.tensor(1.0)}
    run.scaler = run.scaler and torch.amp.GradScaler("cpu", enabled=False)
    step(run, batch)
    models = torch.nn.ModuleList(run.models) if len(run.models) > 1 else run.model
    expected = models.state_dict()

    keys = {entry.name: key for key, entry in capture.manifest.tensors.items() if entry.role != "state"}
    machine = Machine({key: tensor.clone() for key, tensor in capture.tensors.items()}, "cpu")
    machine.values[keys["gain"]] += 1
    for weight in capture.named("weight"):
        machine.values[keys[weight]].requires_grad_()
    machine.run(portable(op, "cpu") for op in capture.manifest.ops)
    torch.testing.assert_close({name: machine.values[keys[name]] for name in expected}, dict(expected), rtol=0, atol=0)

    for opened in (backend, backend.reopen(backend.save(backend.graph, tmp_path)[0])):
        trace = opened.run(opened.graph, with_gain(opened, 1), opened.options, Probe())
        highest = {result.name: result.reading.high for result in trace.results if result.kind == "weight"}
        assert trace.clean and len(highest) >= 6
        assert highest == pytest.approx({name: expected[name].max().item() for name in highest}, abs=1e-6)
