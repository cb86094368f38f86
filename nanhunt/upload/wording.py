"""Pieces of messages. Names come from the upload, so they may be of any length and hold anything."""

from collections.abc import Iterator
from contextlib import contextmanager

from nanhunt.errors import BadInput, NanhuntError

COPY_AGAIN = "Copy or save it again."
_LONGEST_NAME = 80


def shown(name: str) -> str:
    """The name on one short line, with no control characters."""
    printable = "".join(char if char.isprintable() else "?" for char in name[:_LONGEST_NAME])
    return printable + ("…" if len(name) > _LONGEST_NAME else "")


def quoted(name: str) -> str:
    return f"'{shown(name)}'"


def damaged(name: str, detail: str) -> BadInput:
    return BadInput(f"{name} is truncated or damaged: {detail}.", COPY_AGAIN)


@contextmanager
def parsing(name: str, as_what: str) -> Iterator[None]:
    """Blame the file for whatever another library's parser raises: on bad bytes, that can be any type."""
    try:
        yield
    except (NanhuntError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise damaged(name, f"it cannot be read as {as_what}") from error
