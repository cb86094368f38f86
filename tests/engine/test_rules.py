"""Holds every rule that has a trigger to its claim, in every format. A new rule is tested by existing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanhunt.graph.expr import Const, substitute
from nanhunt.rules.catalogue import RULES
from nanhunt.rules.printing import code
from tests.engine.models import diagnose, from_source, repaired, with_diff

SETTINGS = {"dims": Const((-1,)), "keep": Const(False), "dim": Const(-1)}
BACKWARD_ONLY = {"sigmoid", "two-sided-where", "vector-norm", "root-at-zero", "open-interval"}
NOT_IN_ONNX = {"slogdet", "log-ndtr"}
TRIGGERED = [rule for rule in RULES.values() if rule.trigger]
CASES = [
    pytest.param(rule, form, id=f"{rule.name}-{form}")
    for rule in TRIGGERED
    for form in ("script", "export", "onnx")
    if form != "onnx" or rule.name not in BACKWARD_ONLY | NOT_IN_ONNX
]


def write_model(path, rule):
    """A weight of zeros is added to each operand, and so receives its gradient."""
    names = list(rule.trigger.values)
    shapes = {name: tuple(torch.tensor(value).shape) for name, value in rule.trigger.values.items()}
    lines = [
        "class Model(nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        *(f"        self.shift_{name} = nn.Parameter(torch.zeros({shapes[name]}))" for name in names),
        f"    def forward(self, {', '.join(f'{name}_given' for name in names)}):",
        *(f"        {name} = {name}_given + self.shift_{name}" for name in names),
        f"        return {code(substitute(rule.trigger.example or rule.forms[0][0], SETTINGS))}",
    ]
    return from_source(path, "\n".join(lines).replace(".mT", ".transpose(-1, -2)") + "\n")


def evaluate(model, inputs):
    """The output, and the gradients of a weighted sum of it."""
    output = model(*inputs)
    if not output.requires_grad:
        return [output.double()]
    weights = torch.linspace(0.5, 1, output.numel()).view(output.shape).to(output)
    gradients = torch.autograd.grad((output * weights).sum(), list(model.parameters()))
    return [each.detach().double() for each in (output, *gradients)]


def assert_claim(rule, model, original, inputs):
    got = evaluate(model, inputs)
    assert all(each.isfinite().all() for each in got)
    wanted = evaluate(original, [each.double() for each in inputs])
    narrow = evaluate(original.to(inputs[0].dtype), inputs)
    original.double()
    tolerance = 2e-2 if inputs[0].dtype == torch.float16 else 1e-3
    for mine, right, before in zip(got, wanted, narrow, strict=False):
        # A guard answers only for the sound samples, which each trigger has last.
        known = (
            right.isfinite()
            if rule.kind != "guard"
            else torch.zeros_like(right, dtype=torch.bool).index_fill(0, torch.tensor([-1]), True)
        )
        assert known.any() and (rule.kind != "guard" or before[known].isfinite().all())
        assert (mine - right)[known].norm() <= tolerance * right[known].norm() + 1e-6


@pytest.mark.parametrize(("rule", "form"), CASES)
def test_a_rule_mends_its_trigger_as_it_claims(tmp_path, rule, form):
    dtype = getattr(torch, rule.trigger.dtype)
    kind = write_model(tmp_path / "user.py", rule)
    batch = {f"{name}_given": torch.tensor(value, dtype=dtype) for name, value in rule.trigger.values.items()}
    report = diagnose(tmp_path, kind().to(dtype), batch, form)

    assert report.verdict == "failing"
    (fix,) = report.culprits[0].fixes
    assert (fix.rule, fix.kind, fix.verified) == (rule.name, rule.kind, True)
    models = [repaired(tmp_path, report)]
    if form != "onnx":
        assert fix.diff, "the formula is on one line, so it should have been rewritten there"
        models.append(with_diff(tmp_path / "user.py", fix.diff)().to(dtype))

    @settings(max_examples=8)
    @given(st.integers(0, 2**16))
    def holds_near_the_trigger(seed):
        noise = torch.Generator().manual_seed(seed)
        spread = 0.05 * (seed % 2)
        inputs = [(each * (1 - spread * torch.rand(each.shape, generator=noise))).to(dtype) for each in batch.values()]
        for model in models:
            assert_claim(rule, model, kind().double(), inputs)

    holds_near_the_trigger()


def test_every_rule_with_a_form_has_a_trigger():
    assert [rule.name for rule in RULES.values() if rule.forms and not rule.trigger] == []
