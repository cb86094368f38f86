"""The `nanhunt` command. Each subcommand imports what it needs when it runs, so the others start quickly."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from nanhunt.errors import BadInput, NanhuntError
from nanhunt_app.cli.arguments import make_parser
from nanhunt_app.cli.status import Status

__all__ = ["main", "run"]


def run(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        command = getattr(import_module(f"{__name__}.{args.home}"), args.command)
        return command(args) or 0
    except (NanhuntError, OSError) as error:
        _complain(str(error))
        return Status.BAD_INPUT if isinstance(error, BadInput) else Status.UNFINISHED
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except Exception as error:  # Python's own status for this is 1, which would say that the model is failing
        if args.debug:
            sys.excepthook(type(error), error, error.__traceback__)
        _complain(f"{type(error).__name__}: {error}\nThis is a bug in nanhunt. Add --debug for a traceback to report.")
        return Status.UNFINISHED


def main() -> None:
    status = run()
    gc.freeze()  # spares the interpreter a last collection of everything that torch made
    sys.exit(status)


def _complain(message: str) -> None:
    # Messages quote names from the upload, which must not drive the terminal.
    text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in message)
    print(f"nanhunt: {text}", file=sys.stderr)
