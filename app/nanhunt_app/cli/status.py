"""Exit statuses."""

from enum import IntEnum

from nanhunt.report import Report


class Status(IntEnum):
    HEALTHY = 0
    FAILING = 1
    BAD_INPUT = 2
    UNFINISHED = 3
    INTERRUPTED = 130


def status_of(report: Report, fail_on: str) -> Status:
    if report.verdict == "not_reproduced":
        return Status.UNFINISHED
    failed = report.verdict == "failing" or (fail_on == "risk" and report.risks)
    return Status.FAILING if failed else Status.HEALTHY
