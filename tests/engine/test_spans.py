"""A later ONNX run, which gives whole spans to a session, must show what stepping shows."""

from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nanhunt.backends.onnx import checkpoints, kernels, spans
from nanhunt.batch.model import Batch
from nanhunt.graph.edits import SetOperand, SetTensor, Widen
from nanhunt.graph.expr import Const
from nanhunt.trace import Moment, Probe
from tests.engine.models import diagnose_onnx, set_up_onnx

LENGTH = spans.LARGE
ONES = np.ones(LENGTH, np.float32)
SWALLOWED = "a = Mul(x, two) b = Sqrt(a) bad = IsNaN(b) y = Where(bad, x, b)"
UNARY = ["Relu", "Neg", "Exp", "Log", "Sqrt", "Abs", "Tanh", "Sigmoid", "Softmax<axis = 0>", "Transpose"]
BINARY = ["Add", "Sub", "Mul", "Div", "Max", "Pow"]


def net(body, opset=17):
    return f"""<ir_version: 8, opset_import: ["": {opset}]> net (float[N] x) => (float[] y)
    <float[1] two = {{2}}, int64[2] square = {{-1, 128}}> {{ {body} }}"""


@pytest.fixture(autouse=True, scope="module")
def few_checkpoints():
    """Each ends a span, and a graph as short as these would have one after every node."""
    with patch.object(checkpoints, "STRETCHES", 1):
        yield


def after_a_first_run(folder, body, opset=17, x=ONES):
    start = set_up_onnx(folder, net(body, opset), x=x)
    assert start.trace.raised is None
    return start


def shown(trace):
    """Adding 0 drops the sign of a zero, which the least of 0 and -0 does not have."""
    readings = [
        (event.site.id, each.dtype, each.shape, each.low + 0, each.high + 0, each.producer and each.producer.index)
        for event in trace.events
        for each in (*event.operands.values(), *event.outputs)
    ]
    return readings, trace.outputs, trace.raised and (trace.raised.message, trace.raised.event.site.id)


def check(setup, probe=Probe()):  # noqa: B008 - it is frozen
    """Returns the trace, and how many times a session was run for it."""
    with patch.object(setup.backend, "spans", None):
        stepped = setup.but().run(probe)
    session = onnxruntime.InferenceSession
    with patch.object(session, "run", autospec=True, side_effect=session.run) as run:
        trace = setup.but().run(probe)
    np.testing.assert_equal(shown(trace), shown(stepped))
    return trace, run.call_count


@st.composite
def bodies(draw):
    values, nodes = ["x"], []
    for index, op in enumerate(draw(st.lists(st.sampled_from(UNARY + BINARY), min_size=1, max_size=6))):
        operands = [draw(st.sampled_from(values))] + [draw(st.sampled_from([*values, "two"]))] * (op in BINARY)
        nodes.append(f"v{index} = {op}({', '.join(draw(st.permutations(operands)))})")
        values.append(f"v{index}")
    return f"{' '.join(nodes)} y = Neg({values[-1]})"


@given(bodies(), arrays.arrays(np.float32, 8), st.sampled_from([np.repeat, np.tile]), st.sampled_from([11, 13, 18]))
def test_any_graph_shows_the_same_in_a_span(tmp_path_factory, body, values, spread, opset):
    start = after_a_first_run(tmp_path_factory.mktemp("span"), body, opset)
    check(start.but(batch=Batch({"x": spread(values, LENGTH // 8)})))


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("fill", [1, np.inf])
def test_a_span_takes_one_run_of_a_session(tmp_path, opset, fill):
    start = after_a_first_run(tmp_path, SWALLOWED, opset)
    trace, runs = check(start.but(batch=Batch({"x": ONES * np.float32(fill)})))
    assert len(trace.events) == 4 and runs <= 2


@pytest.mark.parametrize("position", [0, 1, LENGTH // 2 + 3, LENGTH - 1])
def test_one_nan_that_never_leaves_the_span_is_seen(tmp_path, position):
    x = ONES.copy()
    x[position] = -1
    trace, _ = check(after_a_first_run(tmp_path, SWALLOWED).but(batch=Batch({"x": x})))
    assert trace.clean and [event.site.op for event in trace.events if not event.finite] == ["Sqrt"]


@pytest.mark.parametrize("length", [0, 1, LENGTH + 1, 2 * LENGTH])
def test_shapes_may_differ_from_those_of_the_first_run(tmp_path, length):
    trace, _ = check(after_a_first_run(tmp_path, SWALLOWED).but(batch=Batch({"x": np.ones(length, np.float32)})))
    assert trace.events[0].outputs[0].shape == (length,)


def test_an_error_within_a_span_names_its_node(tmp_path):
    start = after_a_first_run(tmp_path, "a = Neg(x) b = Abs(a) c = Reshape(b, square) y = Exp(c)")
    trace, _ = check(start.but(batch=Batch({"x": ONES[8:]})))
    assert trace.raised.event.site.op == "Reshape"


def test_an_overflow_between_two_casts_is_still_seen(tmp_path):
    start = after_a_first_run(tmp_path, "a = Neg(x) h = Cast<to = 10>(a) s = Mul(h, h) b = Cast<to = 1>(s) y = Abs(b)")
    trace, _ = check(start.but(batch=Batch({"x": 300 * ONES})))
    assert np.isinf(trace.outputs[0]).all()


def test_random_numbers_are_drawn_as_in_the_first_run(tmp_path):
    start = after_a_first_run(tmp_path, "a = Neg(x) r = RandomNormalLike(a) b = Add(a, r) y = Abs(b)")
    assert np.array_equal(check(start)[0].outputs[0], start.trace.outputs[0])


def test_a_product_whose_rounding_depends_on_the_number_of_threads_rounds_alike(tmp_path):
    body = """shape = Constant<value_ints = [32, 512]>() m = Reshape(x, shape) t = Transpose(m)
    wide = Concat<axis = 1>(t, t) p = MatMul(m, wide) y = Neg(p)"""
    start = after_a_first_run(tmp_path, body, x=np.random.default_rng(0).normal(size=32 * 512).astype(np.float32))
    assert check(start)[1] <= 2


def test_edits_and_probes_reach_into_a_span(tmp_path):
    start = after_a_first_run(tmp_path, SWALLOWED)
    mul, sqrt = start.graph.producer["a"], start.graph.producer["b"]
    for edit in SetTensor("two", np.float32([9])), SetOperand(mul.id, mul.refs[1][0], Const(9.0)):
        assert (check(start.edited([edit]))[0].outputs[0] == 3).all()
    wide, _ = check(start.edited([Widen(frozenset({sqrt.id}), "float64")]))
    assert "float64" in {event.outputs[0].dtype for event in wide.events}
    moment = Moment(sqrt.id, 0, "forward")
    assert (check(start, Probe(keep=frozenset({moment})))[0].kept[moment].operands["X"] == 2).all()


def test_a_run_resumes_from_the_checkpoints_of_one_with_spans(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "STRETCHES", 3)
    chain = " ".join(f"v{index + 1} = Add(v{index}, two)" for index in range(12))
    later = after_a_first_run(tmp_path, f"v0 = Neg(x) {chain} y = Mul(v12, two)").but()
    assert len(later.trace.checkpoints) > 1
    for index in range(1, 13):
        add = later.graph.producer[f"v{index}"]
        assert (later.edited([SetOperand(add.id, add.refs[1][0], Const(0.0))]).trace.outputs[0] == 42).all()


def test_spans_beyond_the_limit_are_stepped(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_SPAN_SESSIONS", 0)
    assert check(after_a_first_run(tmp_path, SWALLOWED))[1] == 4


def test_the_failing_rows_of_a_large_batch_are_found(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]> net (float[N, K] x) => (float[N, K] y)
    { a = Abs(x) b = Relu(a) c = Log(b) y = Neg(c) }"""
    x = np.ones((8, LENGTH), np.float32)
    x[[2, 5], 77] = 0
    report = diagnose_onnx(tmp_path, text, {"x": x})
    assert (report.culprits[0].op, report.culprits[0].rows) == ("Log", [2, 5]) and report.repair.model
