"""Imports run one way, and the generated pages are current."""

import ast
from pathlib import Path

import pytest

from nanhunt import BadInput
from nanhunt.rules import codes, explain, manual
from nanhunt.rules.catalogue import RULES
from nanhunt.rules.causes import CAUSES

ROOT = Path(__file__).parent.parent
WAYS_IN = ("nanhunt_app", "gradio", "fastapi")
FORMATS = (
    "torch",
    "onnx",
    "onnxruntime",
    *(f"nanhunt.backends.{each}" for each in ("onnx", "torchscript", "exported", "tape")),
)
FORBIDDEN = {
    "nanhunt": (*WAYS_IN, "nanhunt_worker", "celery"),
    "worker": (*WAYS_IN, "torch"),
    "app": FORMATS,
    "nanhunt/graph": (*FORMATS, "nanhunt.backends", "nanhunt.rules", "nanhunt.analysis", "nanhunt.repair"),
    "nanhunt/backends": ("nanhunt.rules", "nanhunt.analysis", "nanhunt.repair", "nanhunt.findings"),
    "nanhunt/rules": (*FORMATS, "nanhunt.backends", "nanhunt.analysis", "nanhunt.repair"),
    "nanhunt/analysis": (*FORMATS, "nanhunt.repair", "nanhunt.findings"),
    "nanhunt/repair": (*FORMATS, "nanhunt.findings"),
    "nanhunt/findings": FORMATS,
    "nanhunt/snippets": FORMATS,
    "nanhunt/render": (*FORMATS, "nanhunt.backends", "nanhunt.analysis", "nanhunt.repair"),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    banned = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert files
    assert [(str(path), name) for path in files for name in imports(path) if f"{name}.".startswith(banned)] == []


@pytest.mark.parametrize("name", manual.pages())
def test_the_reference_pages_are_what_the_catalogue_gives(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == manual.pages()[name], "run `make docs`"


def test_explain_prints_the_text_of_the_pages():
    pages = "".join(manual.pages().values())
    assert all(f"## {section}".rstrip() in pages for code in codes() for section in explain(code).split("## ")[1:])
    with pytest.raises(BadInput, match="The closest are overflow"):
        explain("overflw")


def test_causes_name_only_rules_that_exist():
    assert {rule for cause in CAUSES.values() for rule in cause.rules.split()} <= RULES.keys()
