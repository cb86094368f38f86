"""What a job's folder holds, as typed models."""

import unicodedata
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Literal

from pydantic import BaseModel, Field

from nanhunt.options import Options
from nanhunt.progress import Progress
from nanhunt.report import Verdict

FinalState = Literal["done", "rejected", "failed", "cancelled"]
REPORT_JSON, REPORT_HTML = "report.json", "report.html"
MAX_NAME_BYTES = 200


def now() -> datetime:
    return datetime.now(UTC)


def is_plain_name(name: str) -> bool:
    """Whether this names a file directly inside a folder, with no control character."""
    return (
        name not in ("", "..")
        and PurePath(name).name == name
        and not any(char == "\\" or unicodedata.category(char) in ("Cc", "Cs") for char in name)
        and len(name.encode()) <= MAX_NAME_BYTES
    )


class Submission(BaseModel):
    """job.json: what was asked for. It never changes."""

    version: Literal[1] = Field(1, description="Of the whole folder's format.")
    created: datetime = Field(default_factory=now)
    options: Options
    uploads: list[str] = []
    example: str | None = Field(None, description="Built by the job itself, in place of uploads.")


class Attempt(BaseModel):
    """attempt.json: the latest try, written before the work so that a job which kills its worker is counted."""

    number: int
    started: datetime = Field(default_factory=now)
    progress: Progress = Progress(stage="loading")


class Result(BaseModel):
    """result.json: how the job ended. It is written once."""

    state: FinalState
    finished: datetime = Field(default_factory=now)
    error: str | None = None
    verdict: Verdict | None = None
    summary: str | None = None
    files: list[str] = []
