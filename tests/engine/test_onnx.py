import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nanhunt
from nanhunt.backends.onnx.extremes import measure
from tests.engine.models import diagnose_onnx, repaired

X = np.array([[0.5, -1.0], [100.0, 2.0]], np.float32)
SOFTPLUS = "e = Exp({0}) s = Add(e, one) {1} = Log(s)"


def model(body, opset=17, outputs="float[N, 2] y", functions=""):
    return f"""
    <ir_version: 8, opset_import: ["": {opset}, "local": 1]>
    net (float[N, 2] x) => ({outputs}) <float one = {{1.0}}, int64 three = {{3}}, bool yes = {{1}}> {{ {body} }}
    {functions}"""


def softplus(x, times=1):
    for _ in range(times):
        x = np.logaddexp(x, 0)
    return x


MODELS = {
    **{f"opset {opset}": (model(SOFTPLUS.format("x", "y"), opset), softplus(X)) for opset in (9, 11, 13, 21)},
    "if": (
        model(
            f"y = If(yes) <then_branch = a () => (float[N, 2] t) {{ {SOFTPLUS.format('x', 't')} }},"
            " else_branch = b () => (float[N, 2] t) { e = Neg(x) t = Abs(e) }>"
        ),
        softplus(X),
    ),
    "loop": (
        model(
            "y = Loop(three, yes, x) <body = b (int64 i, bool go, float[N, 2] v) => (bool on, float[N, 2] w)"
            f" {{ on = Identity(go) {SOFTPLUS.format('v', 'w')} }}>"
        ),
        softplus(X, 3),
    ),
    "scan": (
        model(
            "y = Scan(x) <num_scan_inputs = 1, body = b (float[2] v) => (float[2] w)"
            f" {{ {SOFTPLUS.format('v', 'w')} }}>"
        ),
        softplus(X),
    ),
    "function": (
        model(
            "y = local.Soft(x, one)",
            functions='<domain: "local", opset_import: ["": 17]> Soft (v, one) => (w)'
            f" {{ {SOFTPLUS.format('v', 'w')} }}",
        ),
        softplus(X),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_fault_is_found_and_repaired_wherever_it_lies(tmp_path, name):
    text, right = MODELS[name]
    report = diagnose_onnx(tmp_path, text, {"x": X})
    (top,) = report.culprits
    assert (top.op, top.name, top.rows) == ("Exp", "y/e" if name == "function" else "e", [1])
    assert np.allclose(repaired(tmp_path, report)(X), right, rtol=1e-5)
    assert [each.name for each in onnx.load(tmp_path / "out" / report.repair.model).graph.output] == ["y"]


def test_an_overflow_that_a_whole_cpu_session_hides_is_found(tmp_path):
    text = model(
        "h = Cast<to = 10>(x) big = Mul(h, h) bigger = Mul(big, big) back = Sqrt(bigger) y = Cast<to = 1>(back)"
    )
    report = diagnose_onnx(tmp_path, text, {"x": X})
    assert (report.culprits[0].name, report.culprits[0].fixes[0].keep_wide.nodes[:2]) == ("bigger", ["bigger", "back"])


def test_a_model_with_external_data_is_repaired_with_its_own(tmp_path):
    proto = onnx.parser.parse_model(
        model(f"{SOFTPLUS.format('x', 'soft')} y = MatMul(soft, w)", outputs="float[N, 512] y")
    )
    weight = np.linspace(0, 1, 1024, dtype=np.float32).reshape(2, 512)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights.data")
    np.savez(tmp_path / "batch.npz", x=X)
    report = nanhunt.diagnose(tmp_path / "model.onnx", tmp_path / "batch.npz", out=tmp_path / "out")
    (tmp_path / "weights.data").unlink()
    assert report.repair.extra_files == ["model.fixed.onnx.data"]
    assert torch.allclose(repaired(tmp_path, report)(X), torch.tensor(softplus(X) @ weight), rtol=1e-5)


def test_an_op_that_onnx_runtime_lacks_is_refused_by_name(tmp_path):
    with pytest.raises(nanhunt.BadInput, match=r"cannot run the node y \(Mystery\)"):
        diagnose_onnx(tmp_path, model("y = local.Mystery(x)"), {"x": X})


def test_autocast_is_refused_and_training_options_are_reported_unused(tmp_path):
    with pytest.raises(nanhunt.BadInput, match="Use fp16 or bf16"):
        diagnose_onnx(tmp_path, model("y = Abs(x)"), {"x": X}, precision="amp-fp16")
    report = diagnose_onnx(tmp_path, model("y = Abs(x)"), {"x": X}, optimizer="adam")
    assert "Gradients: ONNX runs forward only. Not used: optimizer." in report.run.not_checked


def test_an_onnx_job_imports_no_torch(tmp_path):
    diagnose_onnx(tmp_path, MODELS["opset 13"][0], {"x": X})
    program = "import sys, nanhunt; assert nanhunt.diagnose(*sys.argv[1:]).repair; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.onnx", tmp_path / "batch.npz"], check=True)


def test_a_node_name_cannot_break_out_of_a_snippet(tmp_path):
    proto = onnx.parser.parse_model(
        model("h = Cast<to = 10>(x) a = Mul(h, h) b = Mul(a, a) c = Sqrt(b) y = Cast<to = 1>(c)")
    )
    for node in proto.graph.node:
        node.name = f"{node.output[0]}'\"\nraise SystemExit; $(false)`false`"
    fix = diagnose_onnx(tmp_path, proto, {"x": X}).culprits[0].fixes[0]
    assert not any(line.startswith("raise") for line in fix.snippet.splitlines())
    compile(fix.snippet, "snippet", "exec")
    assert not set("$`;") & set(fix.keep_wide.snippets["TensorRT"].partition("\n")[2])


@given(st.lists(st.integers(0, 2**16 - 1), min_size=1, max_size=6), st.sampled_from([np.float16, ml_dtypes.bfloat16]))
def test_the_extremes_of_halves_are_those_of_their_values(bits, dtype):
    array = np.array(bits, np.uint16).view(dtype)
    reading = measure(array)
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(
            [reading.low + 0.0, reading.high + 0.0], [array.astype(float).min() + 0.0, array.astype(float).max() + 0.0]
        )
