"""A tape must compute what the step computed."""

import numpy as np
import pytest
import torch

import nanhunt
from nanhunt.backends.tape import open_tape
from nanhunt.backends.tape.allowed import portable
from nanhunt.backends.tape.machine import Machine
from nanhunt.capture.archive import read_capture
from nanhunt.capture.format import Op
from nanhunt.options import Options
from nanhunt.trace import Probe
from tests.capture.situations import SITUATIONS, captured, make_batch, start


def with_gain(backend, gain):
    batch = backend.recorded_batch
    return type(batch)(batch.inputs | {"gain": np.array(gain, np.float32)})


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


def test_cudas_own_kernels_are_mapped_to_portable_ones():
    query, key, value = torch.randn(3, 2, 2, 4, 8)
    bias, ones, zeros = torch.randn(2, 2, 4, 4), torch.ones(2), torch.zeros(2)
    attend = torch.nn.functional.scaled_dot_product_attention
    qkv = [query, key, value]
    cases = [
        ("_scaled_dot_product_flash_attention", [*qkv, 0.0, True], attend(*qkv, is_causal=True)),
        ("_scaled_dot_product_efficient_attention", [*qkv, bias, True], attend(*qkv, bias)),
        ("_scaled_dot_product_cudnn_attention", [*qkv, None, True], attend(*qkv)),
        ("_softmax", [query.half(), -1, True], query.half().float().softmax(-1)),
        ("cudnn_batch_norm", [query, ones, zeros, zeros, ones, False, 0.1, 0.0], query),
    ]
    for name, args, expected in cases:
        machine = Machine({}, "cpu")
        machine.run([portable(Op(op=f"aten::{name}", args=args, results=[0, 1, 2]), "cpu")])
        torch.testing.assert_close(machine.values[0], expected)
    with pytest.raises(nanhunt.BadInput, match="does not run on the CPU"):
        portable(Op(op="aten::_cudnn_rnn", args=[]), "cpu")


@pytest.mark.gpu
def test_a_step_captured_on_a_gpu_replays_on_the_cpu(tmp_path):
    run, step = start("plain")
    run.model.cuda()
    batch = {name: each.cuda() for name, each in make_batch(0, gain=0.0).items()}
    watch = nanhunt.watch(*run.watched(), tmp_path, on_failure="skip")
    with watch.step(batch):
        step(run, batch)
    assert nanhunt.diagnose(watch.captures[0], device="cpu").culprits[0].op == "aten::sqrt"
