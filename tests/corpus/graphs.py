"""ONNX failures: hand-built and exported, flat and nested, in old and new opsets."""

import copy
from functools import partial

import torch
from torch import nn

from tests.corpus.case import case
from tests.corpus.parts import INF, Host, samples
from tests.corpus.text import exported, graph

onnx_case = partial(case, "onnx")
HALF = {"options": {"precision": "fp16"}, "cure": {"precision": "fp32"}, "exact": True}


def pair(faulty, stable, batch, around="{}", **details):
    """The model, the batch and the twin, which differ in the text that fills the {} of `around`."""
    model, twin = (graph(around.replace("{}", part), **details) for part in (faulty, stable))
    return model, batch, twin


@onnx_case("forward", ops="Log", place="log_miss", rows=(2,), exact=True)
def onnx_log_of_a_complement_in_opset_9():
    faulty = "p = Sigmoid(h)  miss = Sub(one, p)  log_miss = Log(miss)  z = Neg(log_miss)"
    return pair(faulty, "z = Softplus(h)", {"x": samples(60, (2,))}, opset=9)


@onnx_case("forward", ops="Div", place="scaled", rows=(0, 4))
def onnx_min_max_scaling_of_a_flat_sample():
    around = """low = ReduceMin<axes=[1]>(h)  high = ReduceMax<axes=[1]>(h)  lifted = Sub(h, low)  span = Sub(high, low)
        {}  z = Relu(scaled)"""
    stable = "floored = Max(span, tiny)  scaled = Div(lifted, floored)"
    batch = {"x": samples(0, (0, 4))}
    return pair("scaled = Div(lifted, span)", stable, batch, around, opset=11, constants="float tiny = {1e-9}")


@onnx_case("forward", ops="Exp", place="mass", rows=(5,), exact=True)
def onnx_reduce_log_sum_of_exp():
    faulty, stable = "mass = Exp(h)  norm = ReduceLogSum(mass, last)", "norm = ReduceLogSumExp(h, last)"
    batch = {"x": samples(300, (5,))}
    return pair(faulty, stable, batch, "{}  z = Sub(h, norm)", opset=21, constants="int64[1] last = {-1}")


@onnx_case("forward", ops="Reciprocal", place="inverse_root", rows=(3,))
def onnx_isolated_node_in_a_graph_convolution():
    around = """degree = ReduceSum(edges, last)  {}  inverse_root = Reciprocal(root)
        weighted = Mul(edges, inverse_root)  z = Mul(weighted, h)"""
    edges = torch.rand(6, 8).round().index_fill(0, torch.tensor(3), 0)
    stable = "floored = Max(degree, one)  root = Sqrt(floored)"
    details = {"inputs": "float[N,8] edges", "constants": "int64[1] last = {1}", "opset": 13}
    return pair("root = Sqrt(degree)", stable, {"x": samples(), "edges": edges}, around, **details)


@onnx_case("forward", ops="Asin", place="pitch", rows=(1,))
def onnx_asin_in_a_nested_branch():
    """The inner else branch runs. The branches that do not run would fail for every sample."""
    around = """sine = Mul(h, tenth)  peak = ReduceMax<keepdims=0>(h)  loud = Greater(peak, tenth)  quiet = Not(loud)
        z = If(loud) <
            then_branch = outer () => (float[N,8] chosen) {
                chosen = If(quiet) <
                    then_branch = unused () => (float[N,8] logs) { logs = Log(h) },
                    else_branch = inner () => (float[N,8] pitch) { {} }> },
            else_branch = other () => (float[N,8] roots) { roots = Sqrt(h) }>"""
    stable = "floor = Neg(one)  inside = Clip(sine, floor, one)  pitch = Asin(inside)"
    return pair("pitch = Asin(sine)", stable, {"x": samples(30, (1,))}, around, constants="float tenth = {0.1}")


@onnx_case("forward", ops="Div", place="balanced", rows=(4,))
def onnx_sinkhorn_kernel_vanishes_in_a_loop():
    around = """cost = Abs(h)  gain = Neg(cost)  kernel = Exp(gain)  going = Cast<to=9>(one)
        z = Loop(turns, going, kernel) <body = turn (int64 i, bool on, float[N,8] plan) => (bool go, float[N,8] next) {
            go = Identity(on)  total = ReduceSum(plan, last)  {}  next = Mul(balanced, stem_root) }>"""
    stable = "floored = Max(total, tiny)  balanced = Div(plan, floored)"
    constants = "int64 turns = {3}, int64[1] last = {1}, float tiny = {1e-20}"
    return pair("balanced = Div(plan, total)", stable, {"x": samples(1e5, (4,))}, around, constants=constants)


@onnx_case("forward", ops="Log", place="log_survival", rows=(2,))
def onnx_survival_underflows_in_a_scan():
    around = """size = Abs(h)  odds = Add(size, one)  steps = Reciprocal(odds)
        start = ReduceMax<axes=[1], keepdims=0>(steps)
        end, z = Scan(start, steps) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
            body = step (float[N] alive, float[N] p) => (float[N] survival, float[N] log_survival) {
                survival = Mul(alive, p)  {} }>"""
    stable = "floored = Max(survival, tiny)  log_survival = Log(floored)"
    batch = {"x": samples(1e7, (2,))}
    return pair("log_survival = Log(survival)", stable, batch, around, opset=16, constants="float tiny = {1e-30}")


@onnx_case("forward", ops="Exp", place="second_gate", rows=(3,), exact=True)
def onnx_sigmoid_by_exp_in_nested_functions():
    """Only the second of two calls gets large values."""
    functions = """
        <domain: "local", opset_import: ["": 18]>
        Logistic (v) => (s) { e = Exp(v)  unit = Constant<value_float=1.0>()  d = Add(unit, e)  s = Div(e, d) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Gate (v) => (g) { s = local.Logistic(v)  g = Mul(v, s) }"""
    around = "bounded = Tanh(h)  first_gate = local.Gate(bounded)  {}  z = Add(first_gate, second_gate)"
    stable = "s = Sigmoid(h)  second_gate = Mul(h, s)"
    return pair("second_gate = local.Gate(h)", stable, {"x": samples(300, (3,))}, around, opset=18, functions=functions)


@onnx_case("forward", ops="ReduceSumSquare", place="energy", rows=(1,), **HALF)
def onnx_sum_of_squares_overflows_silently():
    """https://github.com/microsoft/onnxruntime/issues/21345"""
    body = "energy = ReduceSumSquare<axes=[1]>(h)  length = Sqrt(energy)  z = Div(h, length)"
    return graph(body), {"x": samples(400, (1,))}


@onnx_case("forward", ops="Mul", place="gated", rows=(5,), **HALF)
def onnx_gated_product_overflows_before_the_norm():
    body = """up = MatMul(h, w_up)  gate = Relu(h)  gated = Mul(gate, up)  down = MatMul(gated, w_down)
        size = Abs(down)  peak = ReduceMax<axes=[1]>(size)  z = Div(down, peak)"""
    return graph(body, weights="float[8,8] w_up, float[8,8] w_down"), {"x": samples(1000, (5,))}


@onnx_case("weights", place="stored_var")
def onnx_negative_stored_variance():
    build = partial(
        graph,
        "normed = BatchNormalization(h, gamma, beta, stored_mean, stored_var)  z = Relu(normed)",
        weights="float[8] gamma, float[8] beta, float[8] stored_mean, float[8] stored_var",
        opset=15,
    )
    return build(stored_var=[1] * 7 + [-0.002]), {"x": samples()}, build(stored_var=[1] * 8)


@onnx_case("input", place="depth", rows=(2,))
def onnx_infinite_depth_beside_an_intended_mask():
    body = "masked = Add(h, mask)  weights = Softmax(masked)  z = Mul(weights, depth)"
    mask, depth = torch.zeros(6, 8), torch.rand(6, 8)
    mask[[0, 2, 3], 6:], depth[2, 1] = -INF, INF
    return graph(body, inputs="float[N,8] mask, float[N,8] depth"), {"x": samples(), "mask": mask, "depth": depth}


def export_both(block, batch, **how):
    model = Host(block)
    twin = copy.deepcopy(model)
    twin.block.forward = twin.block.stable
    return exported(model, batch, **how), batch, exported(twin, batch, dynamo=False)


class Entropy(nn.Module):
    def forward(self, h):
        p = h.softmax(-1)
        return p - p * torch.log2(p)

    def stable(self, h):
        return h.softmax(-1) * (1 - h.log_softmax(-1) * 1.442695)


@onnx_case("forward", ops="Log", place="block", rows=(4,), exact=True)
def onnx_entropy_in_bits_from_the_older_exporter():
    return export_both(Entropy(), {"x": samples(300, (4,))}, dynamo=False, opset_version=14)


class ExpTanh(nn.Module):
    def forward(self, h):
        doubled = torch.exp(2 * h)
        return (doubled - 1) / (doubled + 1)

    def stable(self, h):
        return h.tanh()


@onnx_case("forward", ops="Exp", place="block", line="torch.exp(2 * h)", rows=(0,), exact=True)
def onnx_tanh_from_one_exp_from_the_dynamo_exporter():
    return export_both(ExpTanh(), {"x": samples(200, (0,))}, dynamo=True)
