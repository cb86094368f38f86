"""The report for a terminal, in the shape of a compiler's diagnostic."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from nanhunt.render import wording
from nanhunt.report import Culprit, Fix, Report, Run

_VERDICT_STYLES = {"failing": "bold red", "healthy": "bold green", "not_reproduced": "bold yellow"}
_MOST_NOTICES = 5


def terminal(report: Report) -> RenderableType:
    """Something to give to `rich.console.Console.print`."""
    verdict = (f"{wording.VERDICTS[report.verdict]}: ", _VERDICT_STYLES[report.verdict])
    parts: list[RenderableType] = [_line(verdict, (report.summary, "bold"))]
    for culprit in report.culprits:
        title = _line((f"#{culprit.rank} {culprit.cause}: ", "bold red"), (wording.headline(culprit), "bold"))
        parts += [Text(), title, _indented(*_culprit(culprit, report.run))]
    return Group(*parts, Text(), *_closing(report))


def _culprit(culprit: Culprit, run: Run) -> Iterator[RenderableType]:
    yield _line((wording.whereabouts(culprit), "cyan"))
    if culprit.source and culprit.source.code:
        yield _line((f"{culprit.source.line} | ", "dim"), (culprit.source.code, "bold"))
    yield _line((culprit.explanation, ""))
    for label, text in wording.facts(culprit, run):
        yield _line((f"{label}: ", "dim"), (text, ""))
    if culprit.fixes:
        yield from _fix(culprit.fixes[0])
    for fix in culprit.fixes[1:]:
        yield _line((f"or ({wording.standing(fix)}): ", "dim"), (fix.title, ""))
    if not any(fix.verified for fix in culprit.fixes):
        for trial in culprit.failed_trials:
            yield _line(("tried: ", "yellow"), (f"{trial.title}: {trial.reason}", ""))


def _fix(fix: Fix) -> Iterator[RenderableType]:
    style = "green" if fix.verified else "yellow"
    yield _line((f"fix ({wording.standing(fix)}): ", f"bold {style}"), (fix.title, ""))
    yield _indented(Text(wording.printable(fix.snippet.rstrip()), style))


def _closing(report: Report) -> Iterator[RenderableType]:
    if outcome := wording.outcome(report):
        yield _line((outcome, "bold green" if report.repair else "bold yellow"))
    for risk in report.risks[:_MOST_NOTICES]:
        yield _line((f"risk {risk.code}: ", "yellow"), (wording.notice(risk), ""))
    if len(report.risks) > _MOST_NOTICES:
        yield _line((f"{wording.counted(len(report.risks) - _MOST_NOTICES, 'more risk')} in report.json", "dim"))
    for label, texts in (("batch", report.run.decisions), ("not checked", report.run.not_checked)):
        for text in texts:
            yield _line((f"{label}: {text}", "dim"))
    harmless = sum(item.count for item in report.harmless)
    aside = f"; {wording.counted(harmless, 'op')} gave harmless non-finite values" if harmless else ""
    yield _line((wording.effort(report.run) + aside, "dim"))


def _line(*pieces: tuple[str, str]) -> Text:
    """Styled pieces on one line. A `Text` is never read as markup."""
    return Text.assemble(*((wording.one_line(text), style) for text, style in pieces))


def _indented(*parts: RenderableType) -> Padding:
    return Padding(Group(*parts), (0, 0, 0, 3), expand=False)
