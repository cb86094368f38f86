"""The options of a diagnosis: one definition for flags, keywords, form fields and controls."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nanhunt.errors import BadInput

Loss = Literal["auto", "none", "output", "mse", "l1", "cross_entropy", "nll", "bce", "bce_with_logits"]
Precision = Literal["model", "fp32", "fp16", "bf16", "amp-fp16", "amp-bf16"]
MAX_STEPS = 10_000


class Options(BaseModel):
    """How to run the model. Each description is the help text wherever the option is offered."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    loss: Loss = Field(
        "auto",
        description="auto: a scalar output is the loss, and other outputs get a random gradient. none: forward only. "
        "output: the first output, summed. The others compare the first output with the target.",
    )
    target: str | None = Field(
        None,
        max_length=200,
        description="The batch entry for the loss. By default 'target', or the one entry that the model does not take.",
    )
    precision: Precision = Field(
        "model", description="model: as saved. fp32, fp16, bf16: weights and inputs cast whole. amp-*: autocast."
    )
    mode: Literal["train", "eval"] | None = Field(None, description="Training or evaluation mode. By default as saved.")
    optimizer: Literal["sgd", "adam", "adamw", "rmsprop"] | None = Field(
        None, description="Also update the weights, with PyTorch's defaults."
    )
    lr: float | None = Field(None, gt=0, description="The optimizer's learning rate.")
    eps: float | None = Field(None, ge=0, description="The optimizer's epsilon (not for sgd).")
    steps: int = Field(1, ge=1, le=MAX_STEPS, description="Optimizer steps to take on this batch.")
    loss_scale: float = Field(1.0, gt=0, description="Multiply the loss by this before backward, as GradScaler does.")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$", description="auto, cpu, cuda or cuda:N.")
    compare: str | None = Field(
        None,
        pattern=r"^(cpu|optimized|[A-Za-z]{1,40}ExecutionProvider)$",
        description="Run a second way and name the first op that differs. cpu: the device against the CPU. "
        "For ONNX also optimized, or a provider's name: that optimised session against the node-by-node run.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds dropout, sampling and the random gradient.")
    time_budget: float | None = Field(
        None, gt=0, description="Seconds after which the search stops and reports the best repair so far."
    )

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.optimizer is None:
            given = {"lr": self.lr is not None, "eps": self.eps is not None, "steps": self.steps > 1}
            if idle := [name for name, is_set in given.items() if is_set]:
                raise ValueError(f"{' and '.join(idle)} can only be used with an optimizer")
        elif self.loss == "none":
            raise ValueError("an optimizer needs gradients, which loss=none leaves out")
        elif self.optimizer == "sgd" and self.eps is not None:
            raise ValueError("the optimizer sgd has no eps")
        return self

    @property
    def needs_target(self) -> bool:
        return self.loss not in ("auto", "none", "output")


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate keywords or form fields, in which None and "" stand for the default."""
    try:
        return Options(**{name: value for name, value in values.items() if value is not None and value != ""})
    except ValidationError as error:
        faults = [_describe(fault) for fault in error.errors()]
        raise BadInput(" ".join(faults), "`nanhunt diagnose --help` lists the options.") from None


def _describe(fault: Mapping[str, Any]) -> str:
    if not fault["loc"]:
        return f"Bad options: {fault['ctx']['error']}."
    name = fault["loc"][0]
    if fault["type"] == "extra_forbidden":
        return f"There is no option {name!r:.60}."
    reason = Options.model_fields[name].description if fault["type"] == "string_pattern_mismatch" else fault["msg"]
    return f"Bad value {fault['input']!r:.60} for {name}: {str(reason).rstrip('.')}."
