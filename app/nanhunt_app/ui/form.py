"""The page and what its buttons do. There is no session: the job's id, which is in the URL, is all the state."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.blocks import Block
from gradio.components import Component

from nanhunt.errors import NanhuntError
from nanhunt.examples import EXAMPLES
from nanhunt.options import Options
from nanhunt_app.jobs import Job, Jobs, NoSuchJob, TooLarge
from nanhunt_app.ui.controls import option_controls, shown_values
from nanhunt_app.ui.panels import panel
from nanhunt_worker.settings import MB, Settings

Values = dict[Component, Any]
Updates = dict[Block, Any]

# Each event is one short request, outside Gradio's queue and its API.
_DIRECT: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}
_html = partial(gr.HTML, apply_default_css=False, js_on_load="nanhunt.bindPanel(element, trigger)")


class Form:
    def __init__(self, jobs: Jobs, settings: Settings) -> None:
        self.jobs, self.settings = jobs, settings
        with gr.Blocks(title="nanhunt", analytics_enabled=False, fill_width=True) as self.blocks:
            self._lay_out()
            self._connect()

    def _lay_out(self) -> None:
        limit_mb = self.settings.max_upload_mb
        self.job_id = gr.Textbox(visible="hidden")
        self.job_timer, self.history_timer = gr.Timer(0.4, active=False), gr.Timer(3, active=False)
        self.masthead = _html()
        self.intro = _html(panel("intro"), visible=False)
        with gr.Row(visible=False, elem_id="toolbar") as self.toolbar:
            self.heading = _html()
            self.again = gr.Button("Run again with other options", elem_classes="action", scale=0)
            self.cancel = gr.Button("Cancel", elem_classes="action", scale=0)
        with gr.Row(visible=False) as self.entry:
            with gr.Column(scale=3):
                self.files = gr.File(label="Model and batch", file_count="multiple", elem_id="files")
                _html(
                    panel("refusal", message=str(TooLarge(limit_mb)), job=None),
                    elem_id="oversize",
                    js_on_load=f"nanhunt.refuseOversize(element.closest('#oversize'), {limit_mb * MB})",
                )
                self.refusal = _html(visible=False)
                self.options = option_controls()
                self.diagnose = gr.Button("Diagnose", variant="primary")
            with gr.Column(scale=2) as self.recipes:
                _html(panel("recipes", limit_mb=limit_mb))
        self.examples = _html(panel("examples", examples=EXAMPLES), visible=False)
        self.outcome = _html(visible=False)
        self.history = _html()

    def _connect(self) -> None:
        # Any event may update any part of the page.
        outputs = [block for block in vars(self).values() if isinstance(block, Component | gr.Row | gr.Column)]
        outputs += self.options.values()

        def on(event: Callable[..., Any], handler: Callable[..., Updates], inputs: Any = None) -> None:
            event(handler, inputs, outputs, **_DIRECT)

        on(self.blocks.load, self._open)
        on(self.diagnose.click, self._submit, {self.job_id, self.files, *self.options.values()})
        on(self.examples.click, self._run_example)
        on(self.again.click, self._offer_rerun)
        on(self.history.click, self._delete, self.job_id)
        on(self.job_timer.tick, self._poll, self.job_id)
        self.history_timer.tick(self._list_jobs, None, [self.history, self.history_timer], **_DIRECT)
        self.cancel.click(self._cancel, self.job_id, **_DIRECT)
        self.job_id.change(None, self.job_id, js="id => nanhunt.showInAddressBar(id)")

    def _open(self, request: gr.Request) -> Updates:
        masthead = panel("masthead", owner=_owner(request) if self.settings.tokens else None)
        return {self.masthead: masthead, **self._look_up(request.query_params.get("job"), request)}

    def _submit(self, values: Values, request: gr.Request) -> Updates:
        owner, job_id, files = _owner(request), values[self.job_id], values[self.files] or []
        options = {name: (values[control] or "").strip() for name, control in self.options.items()}
        if job_id and not files:
            return self._start(lambda: self.jobs.rerun(owner, job_id, options), request)
        return self._start(lambda: self.jobs.submit(owner, [Path(file) for file in files], options), request)

    def _run_example(self, click: gr.EventData, request: gr.Request) -> Updates:
        return self._start(lambda: self.jobs.submit_example(_owner(request), click.choice), request)

    def _start(self, submit: Callable[[], Job], request: gr.Request) -> Updates:
        try:
            return self._show(submit(), request)
        except NanhuntError as error:
            return self._refuse(str(error))

    def _offer_rerun(self) -> Updates:
        """The options without the upload. With no files in it, the form reuses the job's."""
        hidden = {block: gr.update(visible=False) for block in (self.again, self.recipes)}
        return {self.entry: gr.update(visible=True), self.files: gr.update(value=None, visible=False), **hidden}

    def _poll(self, job_id: str, request: gr.Request) -> Updates:
        """While the job lasts, only its progress is drawn anew."""
        with suppress(NoSuchJob):
            job = self.jobs.get(_owner(request), job_id)
            if not job.is_final:
                return {self.outcome: panel("outcome", job=job)}
        return self._look_up(job_id, request)

    def _look_up(self, job_id: str | None, request: gr.Request) -> Updates:
        try:
            return self._show(self.jobs.get(_owner(request), job_id) if job_id else None, request)
        except NoSuchJob as refusal:
            return self._show(None, request) | self._refuse(str(refusal))

    def _cancel(self, job_id: str, request: gr.Request) -> None:
        with suppress(NoSuchJob):  # the next poll says so
            self.jobs.cancel(_owner(request), job_id)

    def _delete(self, job_id: str, click: gr.EventData, request: gr.Request) -> Updates:
        with suppress(NoSuchJob):
            self.jobs.delete(_owner(request), click.choice)
        return self._show(None, request) if click.choice == job_id else self._list_jobs(request)

    def _list_jobs(self, request: gr.Request) -> Updates:
        jobs = self.jobs.history(_owner(request))
        return {
            self.history: panel("history", jobs=jobs, days=self.settings.retention_days),
            self.history_timer: gr.Timer(active=not all(job.is_final for job in jobs)),
        }

    def _refuse(self, message: str, job: Job | None = None) -> Updates:
        return {self.refusal: gr.update(value=panel("refusal", message=message, job=job), visible=True)}

    def _show(self, job: Job | None, request: gr.Request) -> Updates:
        """The whole page for this job. A rejected one leads back to the upload, with the reason beside it."""
        at_start = job is None or job.state == "rejected"
        live = job is not None and not job.is_final
        visible = dict.fromkeys([self.intro, self.entry, self.files, self.recipes, self.examples], at_start)
        visible |= {self.toolbar: not at_start, self.outcome: not at_start, self.refusal: False}
        visible |= {self.cancel: live, self.again: not live}
        updates: Updates = {block: gr.update(visible=shown) for block, shown in visible.items()}
        updates |= {self.job_id: job.id if job else "", self.job_timer: gr.Timer(active=live)}
        options = shown_values(job.options if job else Options())
        updates |= {control: options[name] for name, control in self.options.items()}
        if job:
            updates[self.heading] = panel("heading", job=job)
            updates[self.outcome]["value"] = panel("outcome", job=job)
            if job.state == "rejected":
                updates |= self._refuse(job.error or "", job)
        return updates | self._list_jobs(request)


def _owner(request: gr.Request) -> str:
    return request.state.owner
