"""The command's flags and help."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from nanhunt import __version__
from nanhunt.options import Options

STATUSES = "Exit status: 0 healthy, 1 failing, 2 bad input or usage, 3 could not finish."


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="nanhunt",
        description="Find the op that makes a neural network give NaN or Inf, and a fix that is shown to work.",
        epilog=STATUSES,
    )
    parser.add_argument("--version", action="version", version=f"nanhunt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, home: str, purpose: str, epilog: str | None = None) -> ArgumentParser:
        """A subcommand, which is the function `name` in the module `home`."""
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)
        command.set_defaults(home=home)
        command.add_argument("--debug", action="store_true", help="Print a traceback if nanhunt itself fails.")
        return command

    _add_diagnosis(add("diagnose", "diagnosis", "Diagnose a model on this machine.", STATUSES))

    submit = add("submit", "diagnosis", "Diagnose a model through a nanhunt service.", STATUSES)
    url, token = os.environ.get("NANHUNT_URL"), os.environ.get("NANHUNT_TOKEN")
    submit.add_argument("--url", default=url, required=not url, help="The service's address, or set NANHUNT_URL.")
    submit.add_argument("--token", default=token, help="Your secret. NANHUNT_TOKEN keeps it out of the process list.")
    submit.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="Cancel the job if it has not ended this long after upload."
    )
    _add_diagnosis(submit)

    settings = "Further settings come from NANHUNT_* variables: see docs/settings.md."
    serve = add("serve", "service", "Run the form, the HTTP API and a worker.", settings)
    web = add("web", "service", "Run the form and the HTTP API of a deployment.", settings)
    worker = add("worker", "service", "Run a worker of a deployment.", settings)
    for command in (serve, web):
        command.add_argument("--host", help="The address to listen on (127.0.0.1).")
        command.add_argument("--port", type=int, help="The port to listen on (7860).")
    for command in (serve, web, worker):
        command.add_argument("--data", type=Path, metavar="DIR", help="The folder of jobs (nanhunt-data).")
    for command in (serve, worker):
        command.add_argument("--device", help="Where jobs run: auto, cpu, cuda or cuda:N (auto).")
    worker.add_argument("--check", action="store_true", help="Only exit 0 if a worker on this host can take jobs.")

    example = add("example", "reference", "Write the files of a built-in example.")
    example.add_argument("name", nargs="?", metavar="NAME", help="Leave it out to list the examples.")
    example.add_argument("--out", type=Path, metavar="DIR", help="Where to write them (a folder called NAME).")
    explain = add("explain", "reference", "Explain a cause or a rule that a report names.")
    explain.add_argument("code", nargs="?", metavar="CODE", help="Leave it out to list the codes.")
    add("schema", "reference", "Print the JSON Schema of report.json.")
    return parser


def given_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name in Options.model_fields if (value := getattr(args, name)) is not None}


def _add_diagnosis(command: ArgumentParser) -> None:
    command.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="The model (TorchScript, torch.export or ONNX) and its batch, or one zip that holds everything.",
    )
    options = command.add_argument_group("how to run the model")
    for name, field in Options.model_json_schema()["properties"].items():
        kind = field.get("anyOf", [field])[0]
        default = "" if field["default"] is None else f" ({field['default']})"
        options.add_argument(
            *dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]),
            metavar="|".join(kind.get("enum", [])) or {"integer": "N", "number": "X"}.get(kind["type"], "NAME"),
            help=(field["description"] + default).replace("%", "%%"),
        )
    results = command.add_argument_group("results")
    results.add_argument(
        "--out",
        type=Path,
        default=Path("nanhunt-out"),
        metavar="DIR",
        help="Where report.json, report.html and the repaired files go (%(default)s).",
    )
    results.add_argument("--json", action="store_true", help="Print only the report, as JSON, on standard output.")
    results.add_argument(
        "--fail-on", choices=["failing", "risk"], default="failing", help="risk: a healthy model with a risk exits 1."
    )
    results.add_argument("--sarif", type=Path, metavar="FILE", help="Also write SARIF, for code scanning.")
    results.add_argument("--junit", type=Path, metavar="FILE", help="Also write JUnit XML.")
    results.add_argument("--markdown", type=Path, metavar="FILE", help="Also write Markdown, for a job summary.")
