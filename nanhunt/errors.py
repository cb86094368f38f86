"""The errors that callers may catch."""

from pathlib import Path


class NanhuntError(Exception):
    """The base of every error that nanhunt raises on purpose."""


class BadInput(NanhuntError, ValueError):
    """The files or options are at fault. The message gives the cause, then the next step."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.remedy = cause, remedy


class CouldNotFinish(NanhuntError, RuntimeError):
    """The input may be fine, but no verdict was reached: memory ran out, or a service is unreachable."""


class NonFiniteStep(NanhuntError, FloatingPointError):
    """A watched training step failed. `path` is its capture, or None if this process wrote none."""

    def __init__(self, message: str, path: Path | None = None, step: int = 0) -> None:
        super().__init__(message)
        self.path, self.step = path, step
