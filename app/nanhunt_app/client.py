"""A client for a nanhunt service. It imports no torch, onnx or gradio.

with Client("https://nanhunt.example.com", token) as client:
    report = client.diagnose("model.onnx", "batch.npz", out="results", precision="fp16")
"""

import functools
import math
import mmap
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from nanhunt.errors import BadInput, CouldNotFinish
from nanhunt.options import parse_options
from nanhunt.report import Report
from nanhunt_app.contract import API, Caller, Job, Problem
from nanhunt_worker.records import REPORT_JSON, is_plain_name

__all__ = ["Client", "Job"]

OnUpload = Callable[[int, int], None]  # bytes sent, and bytes in all
Answer = TypeVar("Answer")
Shape = TypeVar("Shape", bound=BaseModel)

FIRST_CONTACT_S = 5  # a wrong address should fail quickly; a service that has answered once may be restarting
TRY_AGAIN = (429, 502, 503, 504)
# How protobuf spells the entry that names a tensor's external file, up to the name's length.
ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff]\x01)")


class Client:
    """Raises BadInput where the files, options or token are at fault, and otherwise CouldNotFinish.

    Calls are repeated for up to `patience` seconds while the service is away or its queue is full.
    """

    def __init__(self, url: str, token: str | None = None, patience: float = 300) -> None:
        if not re.match(r"https?://[^/]", url):
            raise BadInput(f"The address {url!r} does not start with http:// or https://.")
        token = (token or "").strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise BadInput("The token holds a space or a character outside ASCII.")
        try:
            self._http = httpx.Client(
                base_url=url.rstrip("/") + API,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(120, connect=10),
            )
        except httpx.InvalidURL as error:
            raise BadInput(f"The address {url!r} is not valid: {error}.") from None
        self._patience, self._has_answered = patience, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def diagnose(
        self,
        *files: str | Path,
        out: str | Path | None = None,
        timeout: float | None = None,
        on_upload: OnUpload | None = None,
        on_job: Callable[[Job], None] | None = None,
        **options: Any,
    ) -> Report:
        """As nanhunt.diagnose. The job is cancelled on an interrupt, or `timeout` seconds after the upload."""
        job = self.submit(*files, on_upload=on_upload, **options)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            while not job.is_final:
                if on_job:
                    on_job(job)
                if time.monotonic() > deadline:
                    raise CouldNotFinish(f"Job {job.id} was still {job.state} after {timeout:g} s, and is cancelled.")
                job = self.job(job.id, wait=1)
        except (KeyboardInterrupt, CouldNotFinish):
            with suppress(httpx.HTTPError):
                self._http.post(f"/jobs/{job.id}/cancel", timeout=FIRST_CONTACT_S)
            raise
        if job.state == "rejected":
            raise BadInput(job.error or "The upload was rejected.")
        if job.state != "done":
            raise CouldNotFinish(f"Job {job.id} failed. {job.error}" if job.error else f"Job {job.id} was cancelled.")
        if out is not None:
            self.download(job, out)
        return self._call(Report, "GET", f"/jobs/{job.id}/files/{REPORT_JSON}")

    def submit(self, *files: str | Path, on_upload: OnUpload | None = None, **options: Any) -> Job:
        """Upload the files, with any ONNX external data beside them. However often it retries, it makes one job."""
        fields = parse_options(options).model_dump(exclude_unset=True)
        paths = _with_external_data([Path(file) for file in files])
        size = sum(path.stat().st_size for path in paths)
        limit_mb = self._call(Caller, "GET", "/me").max_upload_mb  # a refused token costs no upload
        if size > limit_mb << 20:
            raise BadInput(
                f"The files come to {size >> 20} MB, over the service's limit of {limit_mb} MB.",
                "Run `nanhunt diagnose` here, or ask the operator to raise NANHUNT_MAX_UPLOAD_MB.",
            )
        headers = {"Idempotency-Key": str(uuid.uuid4())}

        def upload() -> httpx.Response:
            with ExitStack() as stack:
                opened = [(path.name, stack.enter_context(path.open("rb"))) for path in paths]
                parts = [
                    ("model", opened[0]),
                    *(("batch", part) for part in opened[1:]),
                ]  # content tells which is which
                whole = self._http.build_request("POST", "/jobs", headers=headers, data=fields, files=parts)
                return self._check(self._http.post("/jobs", headers=whole.headers, content=_counted(whole, on_upload)))

        return _parse(Job, self._persist(upload))

    def job(self, job_id: str, wait: float = 0) -> Job:
        return self._call(Job, "GET", f"/jobs/{job_id}", params={"wait": wait}, timeout=wait + 30)

    def cancel(self, job_id: str) -> Job:
        return self._call(Job, "POST", f"/jobs/{job_id}/cancel")

    def download(self, job: Job, out: str | Path) -> None:
        """Save the report and the repaired files in the folder `out`."""

        def fetch(target: Path) -> None:
            partial = target.with_name(f".{target.name}.part")
            try:
                with self._http.stream("GET", f"/jobs/{job.id}/files/{quote(target.name)}") as answer:
                    self._check(answer)
                    with partial.open("wb") as file:
                        file.writelines(answer.iter_bytes())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

        if not all(map(is_plain_name, job.files)):
            raise CouldNotFinish("The service named a file outside the output folder.")
        Path(out).mkdir(parents=True, exist_ok=True)
        for name in job.files:
            self._persist(functools.partial(fetch, Path(out, name)))

    def _call(self, shape: type[Shape], method: str, path: str, **request: Any) -> Shape:
        return _parse(shape, self._persist(lambda: self._check(self._http.request(method, path, **request))))

    def _persist(self, call: Callable[[], Answer]) -> Answer:
        first_failure, pause = math.inf, 0.25
        while True:
            try:
                return call()
            except (httpx.RequestError, httpx.HTTPStatusError) as error:
                first_failure = min(first_failure, time.monotonic())
                patience = self._patience if self._has_answered else min(self._patience, FIRST_CONTACT_S)
                answer = error.response if isinstance(error, httpx.HTTPStatusError) else None
                asked = answer.headers.get("retry-after", "") if answer else ""
                delay = int(asked) if asked.isdecimal() else pause
                if time.monotonic() + delay - first_failure > patience:
                    where = self._http.base_url.netloc.decode()
                    unreachable = f"Cannot reach the service at {where}: {error or type(error).__name__}"
                    raise CouldNotFinish(_detail(answer) if answer else unreachable) from None
            time.sleep(delay)
            pause = min(2 * pause, 10)

    def _check(self, answer: httpx.Response) -> httpx.Response:
        self._has_answered = True
        if answer.is_success:
            return answer
        answer.read()
        if answer.status_code in TRY_AGAIN:
            answer.raise_for_status()
        if answer.status_code == 401:
            raise BadInput("The service refused the token.", "Give your secret as --token or NANHUNT_TOKEN.")
        if answer.status_code in (400, 403, 413, 422):
            raise BadInput(_detail(answer))
        raise CouldNotFinish(_detail(answer))


def _parse(shape: type[Shape], answer: httpx.Response) -> Shape:
    try:
        return shape.model_validate_json(answer.content)
    except ValueError:
        raise CouldNotFinish(
            f"The answer from {answer.url.path} is not one that this client knows. "
            "Check the address, and that the service runs the same version of nanhunt."
        ) from None


def _detail(answer: httpx.Response) -> str:
    status = f"{answer.url.path} answered {answer.status_code} {answer.reason_phrase}."
    with suppress(ValueError):
        return f"{status} {Problem.model_validate_json(answer.content).detail}"
    return status


def _counted(request: httpx.Request, on_upload: OnUpload | None) -> Iterator[bytes]:
    assert isinstance(request.stream, httpx.SyncByteStream)
    sent, size = 0, int(request.headers["content-length"])
    for chunk in request.stream:
        yield chunk
        sent += len(chunk)
        if on_upload:
            on_upload(sent, size)


def _with_external_data(paths: Sequence[Path]) -> list[Path]:
    """The files, then those beside them that they name as ONNX external data."""
    if not paths:
        raise BadInput("No file was given.", "Give a model and a batch, or one zip that holds both.")
    beside = []
    for path in paths:
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                # A two-byte length that ends in 1 equals its first byte.
                names = {data[hit.end() : hit.end() + hit[1][0]] for hit in ONNX_LOCATION.finditer(data)}
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError:
            raise BadInput(f"{path} is empty.", "Save it again.") from None
        texts = sorted(name.decode(errors="replace").removeprefix("./") for name in names)
        beside += [path.with_name(name) for name in texts if is_plain_name(name)]
    given = {path.name for path in paths}
    return [*paths, *(path for path in beside if path.name not in given and path.is_file())]
