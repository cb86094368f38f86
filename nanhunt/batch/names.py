"""When a name in a batch means a name in a model."""

import re
from collections.abc import Callable, Sequence

from nanhunt.batch.entries import Entry
from nanhunt.errors import BadInput
from nanhunt.upload.wording import quoted
from nanhunt.words import listed

LABEL_NAMES = ("target", "targets", "label", "labels")


def parts(name: str) -> list[str]:
    """The levels of a nested name, without case, and with spaces and hyphens as underscores."""
    return re.split(r"[./]", re.sub(r"[\s-]", "_", name.strip().casefold()))


def _nested_alike(entry: Entry, name: str) -> bool:
    shorter, longer = sorted((parts(entry.name), parts(name)), key=len)
    return longer[-len(shorter) :] == shorter and not all(map(str.isdecimal, shorter))


# From the closest likeness to the loosest.
_LIKENESSES: tuple[Callable[[Entry, str], bool], ...] = (
    lambda entry, name: entry.name == name,
    lambda entry, name: parts(entry.name) == parts(name),
    _nested_alike,
    lambda entry, name: entry.stem is not None and parts(entry.stem) == parts(name),
    lambda entry, name: not entry.is_positional and parts(entry.name)[-1] == parts(name)[-1],
)


def match_names(names: Sequence[str], entries: Sequence[Entry]) -> dict[str, Entry]:
    """The entry that each name means, for the names that have one. No entry serves two names."""
    matched: dict[str, Entry] = {}
    for alike in _LIKENESSES:
        for name in names:
            found = [] if name in matched else [e for e in entries if e not in matched.values() and alike(e, name)]
            if len(found) > 1:
                raise BadInput(
                    f"It is ambiguous which entry is {quoted(name)}: {listed(quoted(each.name) for each in found)}.",
                    "Keep only one of them in the batch, or give that one exactly this name.",
                )
            if found:
                matched[name] = found[0]
    return matched


def nested_under(name: str, entries: Sequence[Entry]) -> dict[str, Entry]:
    """The entries inside a list or dict of this name, by their keys in it."""
    pattern = re.compile(rf"(?:^|[./]){re.escape(name)}[./](.+)", re.IGNORECASE)
    found = [(match[1], entry) for entry in entries if (match := pattern.search(entry.name))]
    if len(members := dict(found)) < len(found):
        raise BadInput(f"It is ambiguous which entries are {quoted(name)}: the batch has it twice.", "Keep only one.")
    return members
