"""The rows for `benchmarks.watch`."""

from collections.abc import Iterator

from benchmarks.table import Job, Row, Settings, against, at_most
from benchmarks.watch import TARGET, watch_overhead


def watched_step(settings: Settings) -> Iterator[Job]:
    def measure() -> list[Row]:
        return [
            at_most(f"A watched step, median of pairs: {name}", ratio, TARGET, against(watched, plain))
            for name, (plain, watched, ratio) in watch_overhead(settings.device, settings.rounds(7)).items()
        ]

    yield "Eager PyTorch", measure
