"""One control for each field of `Options`, made from its definition."""

from typing import Any

import gradio as gr
from gradio.components import Component

from nanhunt.options import Options

_IN_VIEW = ("loss", "precision")


def option_controls() -> dict[str, Component]:
    """Lay out the usual options in a row, and fold the others away."""
    fields = Options.model_json_schema()["properties"]
    with gr.Row():
        controls = {name: _control(name, fields[name]) for name in _IN_VIEW}
    with gr.Accordion("More options", open=False), gr.Row(elem_id="more-options"):
        return controls | {name: _control(name, field) for name, field in fields.items() if name not in controls}


def shown_values(options: Options) -> dict[str, str]:
    return {name: _shown(value) for name, value in options}


def _control(name: str, field: dict[str, Any]) -> Component:
    """Numbers are typed as text, so that `Options` alone judges them, in the same words as everywhere else."""
    common: dict[str, Any] = {"label": name, "info": field["description"], "min_width": 220}
    choices = [choice for variant in field.get("anyOf", [field]) for choice in variant.get("enum", [])]
    if not choices:
        return gr.Textbox(_shown(field["default"]), max_lines=1, interactive=True, **common)
    unset = [("(not set)", "")] if field["default"] is None else []
    return gr.Dropdown([*unset, *choices], value=_shown(field["default"]), interactive=True, filterable=False, **common)


def _shown(value: object) -> str:
    return "" if value is None else str(value)
