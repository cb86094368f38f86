"""Which of Gradio's routes are open, and what may be sent to them.

Left alone, Gradio serves any cached upload to anyone who is signed in, and downloads any URL that an event names as
a file.
"""

import json
import re
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanhunt_app.web.problems import problem

UPLOAD = "/gradio_api/upload"
EVENTS = ("/gradio_api/run/predict", "/gradio_api/queue/join")
OTHERS_NEEDED = re.compile(r"/gradio_api/(upload_progress|queue/data|heartbeat/\w+|info|app_id)")
SENSITIVE = re.compile(r"/(gradio_api|monitoring|login|logout|file|proxy)")


def is_closed(path: str) -> bool:
    return bool(SENSITIVE.match(path)) and path not in (UPLOAD, *EVENTS) and not OTHERS_NEEDED.fullmatch(path)


class UploadedFilesOnly:
    """Passes on an event only if each file that it names lies in the folder of uploads."""

    def __init__(self, app: ASGIApp, uploads: Path) -> None:
        self._app, self._uploads = app, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await Request(scope, receive).body()
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        try:
            json.loads(body, object_hook=self._check)
            app = self._app
        except (ValueError, RecursionError):
            app = problem(422, "This is not an event of the form's, or names a file that was not uploaded.")
        await app(scope, receive_again, send)

    def _check(self, fields: dict[str, Any]) -> None:
        if "path" in fields:
            path = Path(str(fields["path"]))
            if not (path.is_absolute() and path.resolve().is_relative_to(self._uploads)):
                raise ValueError(path)
