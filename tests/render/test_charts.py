import json
import math
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from nanhunt.render import charts
from nanhunt.render.axes import Axis, linear_axis, log_axis
from nanhunt.report import Evidence, Histogram, StepRecord, Values
from tests.render import reports


@given(st.lists(st.floats(min_value=0), min_size=1), st.sampled_from([log_axis, linear_axis]))
def test_an_axis_keeps_any_values_in_order_and_in_view(values, make_axis):
    axis = make_axis(values)
    heights = [axis.height(value) for value in sorted(values)]
    assert heights == sorted(heights)
    assert all(Axis.ZERO <= height <= Axis.NON_FINITE for height in heights)
    assert all(low < high for (low, _), (high, _) in pairwise(axis.ticks))


def test_far_limits_leave_most_of_the_axis_to_the_model():
    axis = log_axis([1.4e-45, 0.01, 100, 3.4e38])
    assert axis.height(100) - axis.height(0.01) > 0.6
    assert dict(axis.ticks)[0.5] == "1"


def test_thinning_keeps_a_lone_bad_op():
    profile = reports.profile(10_000)
    profile.series[1].magnitudes[4321] = math.nan
    forward, _ = charts.magnitudes(profile)
    repaired = forward.lines[1].points
    assert len(repaired) <= 1001
    assert [x for x, height, _ in repaired if height == forward.non_finite_at] == [4321]
    assert forward.marks == [(5000, "#1")]


def test_the_distribution_sets_unsafe_bins_apart():
    histogram = Histogram(operand="x", edges=[-2, -1, 1, 5], counts=[1, 10**6, 3], safe_min=-1, safe_max=2)
    chart = charts.distribution(Evidence(histogram=histogram))
    assert {line.style: [x for x, _, _ in line.points] for line in chart.lines} == {"bar": [1.5], "bad-bar": [0.5, 2.5]}
    assert chart.unsafe == [(-1, 1), (2.25, 4)]
    assert min(height for line in chart.lines for _, height, _ in line.points) > 0.04


def test_with_no_safe_range_the_values_at_fault_mark_their_bins():
    divisor = Values(name="other", dtype="float16", shape=[3], at_fault=[0.0])
    evidence = Evidence(operands=[divisor], histogram=Histogram(operand="other", edges=[-1, 0, 1, 2], counts=[1, 1, 1]))
    unsafe, _ = charts.distribution(evidence).lines
    assert [x for x, _, _ in unsafe.points] == [1.5]


@given(st.lists(st.floats(), min_size=2))
def test_any_history_is_charted_as_strict_json(losses):
    (chart,) = charts.history([StepRecord(step=step, loss=loss) for step, loss in enumerate(losses)], None)
    assert len(json.loads(json.dumps(chart, default=vars, allow_nan=False))["lines"][0]["points"]) == len(losses)
