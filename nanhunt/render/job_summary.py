"""The report as Markdown, for the summary of a CI job or a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator

from nanhunt.render import wording
from nanhunt.report import Culprit, Report, Run

_SIGNS = {"failing": "❌", "healthy": "✅", "not_reproduced": "⚠️"}
_INLINE_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#]")
_BLOCK_OPENER = re.compile(r"^(\d*)([-+=.)])")
_CODE_WORD = re.compile(r"\(?`[^`]+`('s)?[.,:;)]*")
_SELF_LINKING = re.compile(r"://|www\.|@", re.IGNORECASE)


def markdown(report: Report) -> str:
    title = f"## {_SIGNS[report.verdict]} {wording.VERDICTS[report.verdict]}"
    blocks = [f"{title}: {_code(report.run.model)}" if report.run.model else title, _text(report.summary)]
    for culprit in report.culprits:
        blocks += _culprit(culprit, report.run)
    blocks.append(_text(wording.outcome(report)))
    blocks += _folded("Risks", map(wording.notice, report.risks))
    blocks += _folded("Harmless non-finite values", map(wording.notice, report.harmless))
    blocks += _folded("Not checked", report.run.not_checked)
    blocks.append(_text(f"nanhunt: {wording.effort(report.run)}."))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _culprit(culprit: Culprit, run: Run) -> Iterator[str]:
    yield f"### {culprit.rank}. {_text(wording.headline(culprit))}"
    yield f"{_code(culprit.cause)} · {_text(wording.whereabouts(culprit))}"
    if culprit.source and culprit.source.code:
        yield _block(culprit.source.code)
    yield _text(culprit.explanation)
    yield "\n".join(f"- **{label}:** {_text(text)}" for label, text in wording.facts(culprit, run))
    for fix in culprit.fixes[:1]:
        yield f"**Fix** ({wording.standing(fix)}): {_text(fix.title)}"
        yield _block(fix.diff, "diff") if fix.diff else _block(fix.snippet)
        yield wording.what_was_run(fix)
    yield from _folded("Trials that failed", (f"{trial.title}: {trial.reason}" for trial in culprit.failed_trials))


def _folded(title: str, texts: Iterable[str]) -> Iterator[str]:
    if items := [f"- {_text(text)}" for text in texts]:
        yield f"<details><summary>{title} ({len(items)})</summary>"
        yield "\n".join(items)
        yield "</details>"


def _text(text: str) -> str:
    """Prose that stays prose, but for single words in backticks."""
    return _BLOCK_OPENER.sub(r"\1\\\2", " ".join(map(_word, wording.one_line(text).split())))


def _word(word: str) -> str:
    if _CODE_WORD.fullmatch(word):
        return word
    if _SELF_LINKING.search(word):  # escapes do not stop links and mentions
        return _code(word)
    return _INLINE_MARKUP.sub(r"\\\g<0>", word)


def _code(text: str) -> str:
    fence = _fence(text, 1)
    return f"{fence} {wording.one_line(text)} {fence}" if "`" in text else f"`{wording.one_line(text)}`"


def _block(code: str, language: str = "python") -> str:
    fence = _fence(code, 3)
    return "\n".join([fence + language, wording.printable(code).removesuffix("\n"), fence])


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
