"""The report as JUnit XML: one test case for the verdict or for each culprit, and one for each risk."""

from xml.etree import ElementTree

from nanhunt.render import wording
from nanhunt.report import Place, Report


def junit(report: Report, fail_on: wording.FailOn = "failing") -> str:
    """Risks are failures under `fail_on="risk"`, and passing cases otherwise."""
    model = wording.one_line(report.run.model) or "model"
    suite = ElementTree.Element("testsuite", name=f"nanhunt {model}")

    def add_case(name: str, result: str, message: str, text: str, place: Place | None = None) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=model, name=wording.one_line(name))
        if place and place.source:
            case.attrib.update(file=wording.one_line(place.source.file), line=str(place.source.line))
        attributes = {} if result == "system-out" else {"message": wording.one_line(message)}
        ElementTree.SubElement(case, result, attributes).text = wording.printable(text)

    for culprit in report.culprits:
        name = f"#{culprit.rank} {culprit.cause} at {wording.whereabouts(culprit)}"
        add_case(name, "failure", wording.headline(culprit), wording.finding(culprit, report.run), culprit)
    if not report.culprits:
        result = {"healthy": "system-out", "failing": "failure", "not_reproduced": "error"}[report.verdict]
        add_case("values are finite", result, report.summary, report.summary)
    for rank, risk in enumerate(report.risks, 1):
        result = "failure" if fail_on == "risk" else "system-out"
        add_case(f"risk {rank}: {risk.code}", result, risk.message, wording.notice(risk), risk)

    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error"}
    counts = {total: str(len(suite.findall(found))) for total, found in totals.items()}
    suite.attrib.update(counts, skipped="0", time=f"{wording.seconds(report.run):.3f}")
    root = ElementTree.Element("testsuites", counts)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
