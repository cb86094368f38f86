"""The report as SARIF 2.1.0, which code-scanning tools show beside the guilty line."""

import json
from typing import Any
from urllib.parse import quote

import nanhunt
from nanhunt.render import wording
from nanhunt.report import Place, Report

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def sarif(report: Report, fail_on: wording.FailOn = "failing") -> str:
    """Culprits are errors. Risks are errors under `fail_on="risk"`, and warnings otherwise."""
    model = report.run.model or "model"
    results = [
        _result(culprit.cause, "error", wording.finding(culprit, report.run), culprit, model)
        for culprit in report.culprits
    ]
    if report.verdict == "failing" and not results:
        results.append(_result("failing", "error", report.summary, Place(), model))
    risk_level = "error" if fail_on == "risk" else "warning"
    results += [_result(risk.code, risk_level, wording.notice(risk), risk, model) for risk in report.risks]

    rules = [_rule(code) for code in dict.fromkeys(result["ruleId"] for result in results)]
    notes = [report.summary, *(f"Not checked: {text}" for text in report.run.not_checked)]
    run = {
        "tool": {"driver": {"name": "nanhunt", "version": nanhunt.__version__, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": report.verdict != "not_reproduced",
                "toolExecutionNotifications": [{"level": "note", "message": _message(note)} for note in notes],
            }
        ],
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(code: str) -> dict[str, Any]:
    return {
        "id": code,
        "shortDescription": _message(code.replace("-", " ").capitalize()),
        "help": _message(f"`nanhunt explain {code}` describes this."),
    }


def _result(code: str, level: str, text: str, place: Place, model: str) -> dict[str, Any]:
    return {"ruleId": code, "level": level, "message": _message(text), "locations": [_location(place, model)]}


def _location(place: Place, model: str) -> dict[str, Any]:
    """The user's line, or else the model file: GitHub drops a result that has no file."""
    file, line = (place.source.file, place.source.line) if place.source else (model, 1)
    path = quote(wording.one_line(file).replace("\\", "/"))
    uri = f"file:///{path.lstrip('/')}" if path.startswith("/") else path
    location: dict[str, Any] = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": max(line, 1)}}
    }
    if name := place.module or place.name:
        location["logicalLocations"] = [{"fullyQualifiedName": wording.one_line(name)}]
    return location


def _message(text: str) -> dict[str, str]:
    """SARIF reads {0} as a placeholder and [text](target) as a link, even in plain text."""
    return {"text": wording.printable(text).replace("{", "{{").replace("}", "}}").replace("](", "] (")}
