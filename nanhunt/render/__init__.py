"""Every rendering of a report. Text from an upload stays text in each of them."""

from nanhunt.render.console import terminal
from nanhunt.render.job_summary import markdown
from nanhunt.render.junit_xml import junit
from nanhunt.render.page import html, notebook_html
from nanhunt.render.sarif_log import sarif

__all__ = ["html", "junit", "markdown", "notebook_html", "sarif", "terminal"]
