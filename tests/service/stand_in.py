"""A fork server whose work is to run the first upload as Python, which is the worst that a model can do."""

import time

from nanhunt.progress import Progress
from nanhunt.report import Report
from nanhunt_worker.child.server import serve


def work(order, progress):
    def report(verdict="healthy", summary="Fine.", **fields):
        (order.out / "report.json").write_text(Report(verdict=verdict, summary=summary, **fields).to_json())

    def hang():
        progress(Progress(stage="repairing", detail="hanging", trials=7))
        time.sleep(600)

    source = (order.upload / order.names[0]).read_text()
    exec(source, {"order": order, "report": report, "hang": hang})


serve(lambda: None, work)
