"""`nanhunt example`, `nanhunt explain` and `nanhunt schema`."""

import json
import shlex
import sys
from argparse import Namespace

from nanhunt import examples
from nanhunt.report import Report
from nanhunt_app.cli.display import print_result


def example(args: Namespace) -> None:
    if args.name is None:
        width = max(len(entry.name) for entry in examples.EXAMPLES)
        print_result("\n".join(f"{entry.name:{width}}  {entry.title}" for entry in examples.EXAMPLES))
        return
    chosen = examples.find(args.name)
    files = examples.build(chosen.name, args.out or chosen.name)
    flags = [word for name, value in chosen.options.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    print(f"{chosen.title}\n{chosen.blurb}\n", file=sys.stderr)
    print_result(shlex.join(["nanhunt", "diagnose", *map(str, files), *flags]))


def explain(args: Namespace) -> None:
    from nanhunt import rules

    print_result("\n".join(rules.codes()) if args.code is None else rules.explain(args.code))


def schema(_args: Namespace) -> None:
    print_result(json.dumps(Report.model_json_schema(), indent=2))
