"""What a running diagnosis says about itself."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, Field

Stage = Literal["loading", "tracing", "blaming", "repairing", "verifying", "reporting"]


class Progress(BaseModel):
    stage: Stage
    detail: str = Field("", max_length=300, description="May hold names from the upload.")
    trials: int = Field(0, ge=0, description="Candidate fixes run so far.")


OnProgress = Callable[[Progress], None]
