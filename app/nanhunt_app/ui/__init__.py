"""The form in the browser. It uses the same job operations as the HTTP API."""

import gradio as gr
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, Response

from nanhunt import render
from nanhunt_app.contract import API
from nanhunt_app.jobs import Jobs, NoSuchJob
from nanhunt_app.ui.form import Form
from nanhunt_app.ui.panels import ASSETS
from nanhunt_app.ui.theme import THEME
from nanhunt_worker.settings import MB, Settings

__all__ = ["mount"]


def mount(app: FastAPI, jobs: Jobs, settings: Settings) -> FastAPI:
    """Serve the form at /. Call this last, since it takes every path that is left."""

    @app.get("/report/{job_id}", include_in_schema=False)
    def report_page(job_id: str, request: Request) -> Response:
        # Rendered here from report.json: this page shares the form's origin, so no job may have written it.
        try:
            report = jobs.report(request.state.owner, job_id)
        except NoSuchJob as refusal:
            return PlainTextResponse(str(refusal), refusal.status)
        return HTMLResponse(render.html(report, files_url=f"{API}/jobs/{job_id}/files/"))

    style, script = ((ASSETS / name).read_text(encoding="utf-8") for name in ("form.css", "form.js"))
    return gr.mount_gradio_app(
        app,
        Form(jobs, settings).blocks,
        path="/",
        theme=THEME,
        head=f"<style>{style}</style><script>{script}</script>",  # Gradio would rewrite styles given as `css`
        i18n=gr.I18n(en={"upload_text.drop_file": "Drop the model and the batch here", "common.upload": "Add files"}),
        favicon_path=str(ASSETS / "icon.svg"),
        max_file_size=settings.max_upload_mb * MB,
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        show_error=False,
        enable_monitoring=False,
        mcp_server=False,
    )
