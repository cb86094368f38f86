"""The report as one HTML file that works offline."""

from html import escape

from nanhunt.render.job_summary import markdown
from nanhunt.report import Report


def html(report: Report) -> str:
    return f'<!doctype html><meta charset="utf-8"><title>nanhunt</title><pre>{escape(markdown(report))}</pre>'


def notebook_html(report: Report) -> str:
    return f'<iframe sandbox style="width:100%;height:40rem;border:0" srcdoc="{escape(html(report))}"></iframe>'
