"""The parts of the form that are HTML. They all come from one template, which escapes what it is given."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nanhunt import examples
from nanhunt.progress import Stage
from nanhunt.render import wording
from nanhunt.render.page import prose
from nanhunt_app.contract import Job

ASSETS = Path(__file__).with_name("assets")


def panel(name: str, **values: Any) -> str:
    """Render one macro of panels.html.j2."""
    return wording.printable(getattr(_MACROS, name)(**values))


def _title(job: Job) -> str:
    return f"Example: {examples.find(job.example).title}" if job.example else wording.listed(job.uploads, 4)


def _chosen_options(job: Job) -> str:
    return " ".join(f"{name}={value}" for name, value in job.options.model_dump(exclude_defaults=True).items())


def _age(moment: datetime) -> str:
    seconds = max((datetime.now(UTC) - moment).total_seconds(), 0)
    unit, length = next(pair for pair in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= pair[1])
    return f"{seconds // (length or 1):.0f} {unit}"


_environment = Environment(loader=FileSystemLoader(ASSETS), autoescape=True, undefined=StrictUndefined)
_environment.filters.update(job_title=_title, chosen_options=_chosen_options, age=_age, prose=prose)
_environment.globals.update(wording=wording, stages=get_args(Stage))
_MACROS = _environment.get_template("panels.html.j2").module
