"""The text of a JSON or CSV file."""

from pathlib import Path

from nanhunt.errors import BadInput
from nanhunt.upload.kinds import SAVE_A_BATCH
from nanhunt.upload.limits import MAX_TEXT_BYTES, in_units

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path, name: str) -> str:
    import charset_normalizer

    if path.stat().st_size > MAX_TEXT_BYTES:
        raise BadInput(f"{name} is larger than the limit of {in_units(MAX_TEXT_BYTES)} for text.", SAVE_A_BATCH)
    match = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise BadInput(f"{name} is not text in a known encoding.", "Save it as UTF-8.")
    return str(match)
