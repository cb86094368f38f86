"""Limits on what a file may declare. docs/files.md states them."""

from nanhunt.errors import BadInput

MAX_UNPACKED_BYTES = 64 << 30
MAX_COMPRESSION = 100  # weights barely compress; masks and padding do, but fit in the allowance
COMPRESSION_ALLOWANCE_BYTES = 1 << 30
MAX_ZIP_MEMBERS = 20_000
MAX_ZIP_DEPTH = 3
MAX_GRAPH_DEPTH = 100  # nested messages, as in protobuf's own parser

MAX_BATCH_BYTES = 4 << 30
MAX_TEXT_BYTES = 128 << 20
MAX_ENTRIES = 10_000
MAX_NESTING = 32
MAX_PICKLE_INSTRUCTIONS = 5_000_000


def check_batch_size(what: str, size: int) -> None:
    if size > MAX_BATCH_BYTES:
        raise BadInput(
            f"{what} declares {in_units(size)}, over the limit of {in_units(MAX_BATCH_BYTES)} for a batch.",
            "Save only the batch that fails.",
        )


def in_units(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{min(size, 1 << 80) / (1 << shift):.4g} {unit}"
    return f"{size} bytes"
