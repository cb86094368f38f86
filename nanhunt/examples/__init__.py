"""Five small models that fail in five common ways. Listing them imports no torch; building one may."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from nanhunt.errors import BadInput

__all__ = ["EXAMPLES", "Example", "build", "find"]


@dataclass(frozen=True)
class Example:
    name: str
    title: str
    blurb: str
    options: dict[str, str] = field(default_factory=dict)


EXAMPLES = (
    Example("rmse", "Finite loss, NaN gradients", "Anomaly mode blames MseLossBackward, which is innocent."),
    Example("softplus", "One unit's gradients are NaN", "Every output of the forward pass looks fine."),
    Example("noisy_data", "A NaN loss now and then", "Skipping the step would deadlock DDP.", {"loss": "mse"}),
    Example("gan", "A GAN that breaks in fp16", "The same step is sound in fp32.", {"precision": "fp16"}),
    Example("raw_memory", "NaN on the GPU only", "The same script never fails on the CPU."),
)


def find(name: str) -> Example:
    by_name = {example.name: example for example in EXAMPLES}
    if name not in by_name:
        raise BadInput(f"There is no example {name!r:.60}.", f"Choose from {', '.join(by_name)}.")
    return by_name[name]


def build(name: str, folder: str | Path) -> list[Path]:
    """Write the example's model and batch into `folder`, the same each time, and return them in that order."""
    story = import_module(f"{__name__}.{find(name).name}")
    Path(folder).mkdir(parents=True, exist_ok=True)
    return story.write(Path(folder))
