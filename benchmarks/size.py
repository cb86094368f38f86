"""How a diagnosis and its repair grow with the graph, the batch and the weights."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import engine
from benchmarks.cache import MODEL_FILES, Case, Files
from benchmarks.chains import Chain
from benchmarks.measure import Cost, in_fresh_process, median_cost, timed
from benchmarks.table import Job, Row, Settings, against, at_most, each_case, megabytes


def more_ops(settings: Settings) -> Iterator[Job]:
    small = Chain(ops=100 if settings.quick else 1000, width=32, samples=16)
    return _tenfold("10× the ops", small, small._replace(ops=10 * small.ops), settings)


def larger_batch(settings: Settings) -> Iterator[Job]:
    small = Chain(ops=100, width=128, samples=50 if settings.quick else 500)
    return _tenfold("10× the batch", small, small._replace(samples=10 * small.samples), settings)


def large_model(settings: Settings) -> Iterator[Job]:
    chain = Chain(ops=190, width=1024 if settings.quick else 4096, samples=8, external_data=True)
    return each_case(_large_model, (chain.case("onnx"), chain.case("torchscript")), settings)


def _tenfold(measure: str, small: Chain, large: Chain, settings: Settings) -> Iterator[Job]:
    for format in MODEL_FILES:
        yield large.case(format).label, partial(_growth, measure, small.case(format), large.case(format), settings)


def _growth(measure: str, small: Case, large: Case, settings: Settings) -> list[Row]:
    order = (small, large, small) * settings.rounds(3)  # the short one varies more, so it is timed more often
    measured = [(case, _repair(case.files(), settings.device)) for case in order]
    before, after = (median_cost(cost for case, (cost, _) in measured if case is each) for each in (small, large))
    whole_before, whole_after = (median(s for case, (_, s) in measured if case is each) for each in (small, large))
    return [
        at_most(
            f"{measure}: time beyond imports",
            after.seconds / before.seconds,
            12,
            against(after.seconds, before.seconds),
            f"the whole process {whole_after / whole_before:.2f}×",
        ),
        at_most(
            f"{measure}: memory beyond imports",
            after.growth / before.growth,
            12,
            megabytes(after.growth, before.growth),
        ),
    ]


def _repair(files: Files, device: str) -> tuple[Cost, float]:
    """The cost of the diagnosis, and the time of the whole process that made it."""
    seconds, (cost, _) = timed(lambda: in_fresh_process(engine.cost_of_repair, files, device))
    return cost, seconds


def _large_model(case: Case, settings: Settings) -> list[Row]:
    files = case.files()
    size = sum(path.stat().st_size for path in files.model.parent.glob(f"{files.model.name}*"))
    cost, report = in_fresh_process(engine.cost_of_repair, files, settings.device)
    figures = f"{megabytes(cost.peak, size)}; {cost.seconds:.0f} s, {report.run.runs} runs"
    return [at_most("A large model, repaired: peak memory against its size", cost.peak / size, 2.5, figures)]
