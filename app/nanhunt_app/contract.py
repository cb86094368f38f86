"""What the HTTP API answers with, shared by the server and the client."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from nanhunt.options import Options
from nanhunt.progress import Progress
from nanhunt.report import Verdict
from nanhunt_worker.records import FinalState

API = "/api/v1"


class Job(BaseModel):
    id: str
    state: Literal["queued", "running"] | FinalState = Field(
        description="rejected: the upload is at fault. failed: the service is, or a limit was reached."
    )
    position: int | None = Field(None, description="While queued, the place in the queue, from 1.")
    progress: Progress | None = Field(None, description="While running.")
    verdict: Verdict | None = Field(None, description="Once done, like `summary` and `files`.")
    summary: str | None = None
    error: str | None = Field(None, description="Once rejected or failed: the cause, then the next step.")
    files: list[str] = []
    uploads: list[str] = []
    example: str | None = Field(None, description="The built-in example that stands in for uploads.")
    options: Options
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None

    @property
    def is_final(self) -> bool:
        return self.state not in ("queued", "running")


class Caller(BaseModel):
    """Who the token stands for, and the limits that their jobs meet."""

    owner: str
    max_upload_mb: int
    job_timeout_s: float


class Problem(BaseModel):
    detail: str = Field(description="The cause, then the next step.")
