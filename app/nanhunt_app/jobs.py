"""What a person can do with jobs. The HTTP API and the form both go through here.

Every call names the owner, and another's job is NoSuchJob. Calls block on the disk and are safe from any thread.
"""

import errno
import hashlib
import logging
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nanhunt import examples
from nanhunt.errors import BadInput, NanhuntError
from nanhunt.options import parse_options
from nanhunt.report import Report
from nanhunt_app.contract import Job
from nanhunt_worker.broker import Broker
from nanhunt_worker.records import MAX_NAME_BYTES, REPORT_JSON, Result, Submission, is_plain_name
from nanhunt_worker.settings import MB, Settings
from nanhunt_worker.store import JobFolder, Store

__all__ = ["DiskFull", "Job", "Jobs", "NoSuchJob", "QueueFull", "Refusal", "TooLarge"]

MAX_FILES = 2000  # ONNX may keep each weight in a file of its own
DELETE_PATIENCE_S = 3

log = logging.getLogger(__name__)


class Refusal(NanhuntError):
    """The service will not do this. The message is for the person, and `status` for HTTP."""

    status: int


class NoSuchJob(Refusal):
    status = 404


class TooLarge(Refusal):
    status = 413

    def __init__(self, limit_mb: int) -> None:
        super().__init__(
            f"The upload is over this service's limit of {limit_mb} MB. "
            "Run `nanhunt diagnose` on your own machine, or ask the operator to raise NANHUNT_MAX_UPLOAD_MB."
        )


class QueueFull(Refusal):
    status = 429


class DiskFull(Refusal):
    status = 507

    def __init__(self) -> None:
        super().__init__("The service's disk is too full. Delete jobs that you no longer need, or tell the operator.")


class Draft:
    """A job that is still being uploaded."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.names: list[str] = []

    def place(self, name: str) -> Path:
        """Where to write the next file."""
        if not is_plain_name(name):
            raise BadInput(
                f"The file name {name!r:.120} holds a path or a control character, or is over {MAX_NAME_BYTES} bytes.",
                "Send the file under a plain name.",
            )
        if name in self.names:
            raise BadInput(f"Two files are named {name!r}.", "Rename one of them.")
        if len(self.names) == MAX_FILES:
            raise BadInput(f"The upload has more than {MAX_FILES} files.", "Send them as one zip.")
        self.names.append(name)
        return self.folder.upload / name


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.store, self.broker = settings, Store(settings.data), Broker(settings)
        self._accepting = threading.Lock()  # so that parallel uploads cannot overfill the queue

    def submit(self, owner: str, files: Sequence[Path], options: Mapping[str, Any]) -> Job:
        """Queue a job on these files, which the caller may then delete but not edit. Raises BadInput or a Refusal."""
        if not files:
            raise BadInput("No file was given.", "Upload a model and a batch, or one zip that holds both.")
        with self.draft(sum(path.stat().st_size for path in files)) as draft:
            for path in files:
                _link_or_copy(path, draft.place(path.name))
            return self.accept(draft, owner, options)

    def submit_example(self, owner: str, name: str, options: Mapping[str, Any] | None = None) -> Job:
        """Queue one of the built-in examples, by default with its own options. The job builds its files."""
        example = examples.find(name)
        with self.draft() as draft:
            return self.accept(draft, owner, example.options if options is None else options, example=name)

    def rerun(self, owner: str, job_id: str, options: Mapping[str, Any]) -> Job:
        """Queue a new job on an earlier one's files, with these options in place of all of its own."""
        with self._folder(owner, job_id) as folder:
            earlier = folder.submission()
            if earlier.example:
                return self.submit_example(owner, earlier.example, options)
            return self.submit(owner, [folder.upload / name for name in earlier.uploads], options)

    def get(self, owner: str, job_id: str) -> Job:
        with self._folder(owner, job_id) as folder:
            job = describe(folder)
        self._number([job])
        return job

    def has_ended(self, owner: str, job_id: str) -> bool:
        """Cheaper than get(), for polling."""
        with self._folder(owner, job_id) as folder:
            return folder.result() is not None

    def history(self, owner: str, limit: int = 100) -> list[Job]:
        """The owner's jobs, newest first."""
        found = []
        for folder in self.store.jobs(owner):
            with suppress(FileNotFoundError, ValueError):  # deleted meanwhile, or of a format that we cannot read
                found.append(describe(folder))
        found = sorted(found, key=lambda job: job.created, reverse=True)[:limit]
        self._number(found)
        return found

    def cancel(self, owner: str, job_id: str) -> Job:
        """A queued job ends at once and a running one within moments. A finished one stays as it is."""
        with self._folder(owner, job_id) as folder:
            folder.ask_to_cancel()
            with folder.claim() as free:
                if free:
                    self.store.finish(folder, Result(state="cancelled"))
        log.info("job=%s owner=%s asked to cancel", job_id, owner)
        return self.get(owner, job_id)

    def delete(self, owner: str, job_id: str) -> None:
        """Stop the job and remove its uploads and results."""
        with self._folder(owner, job_id) as folder:
            with suppress(OSError):  # deleting must work on a full disk
                folder.ask_to_cancel()
            deadline = time.monotonic() + DELETE_PATIENCE_S
            while folder.is_running() and time.monotonic() < deadline:
                time.sleep(0.02)
            self.store.delete(folder)
        log.info("job=%s owner=%s deleted", job_id, owner)

    def file(self, owner: str, job_id: str, name: str) -> Path:
        """One of `Job.files`. People download it from /api/v1/jobs/ID/files/NAME."""
        with self._folder(owner, job_id) as folder:
            result = folder.result()
        if result is None or name not in result.files:
            raise NoSuchJob("This job has no such file. Its `files` lists them once it is done.")
        return folder.files / name

    def report(self, owner: str, job_id: str) -> Report:
        with self._folder(owner, job_id):
            return Report.load(self.file(owner, job_id, REPORT_JSON))

    def check_room(self, size: int = 0) -> None:
        """Refuse now an upload of this many bytes that could not be kept."""
        if size > self.settings.max_upload_mb * MB:
            raise TooLarge(self.settings.max_upload_mb)
        self.check_disk(size)
        if len(self.store.unfinished()) >= self.settings.max_queued:
            raise QueueFull(f"The queue is full, with {self.settings.max_queued} jobs. Try again in a minute.")

    def check_disk(self, size: int) -> None:
        if self.store.free_bytes() - size < self.settings.min_free_mb * MB:
            raise DiskFull

    @contextmanager
    def draft(self, size: int = 0) -> Iterator[Draft]:
        self.check_room(size)
        try:
            with self.store.draft() as folder:
                yield Draft(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull from error
            raise

    def accept(
        self, draft: Draft, owner: str, options: Mapping[str, Any], key: str | None = None, example: str | None = None
    ) -> Job:
        """Make the draft a job. Drafts with the same owner and key make one job between them."""
        submission = Submission(options=parse_options(options), uploads=draft.names, example=example)
        job_id = id_for(owner, key or secrets.token_hex(16))
        with self._accepting:
            self.check_room()
            self.store.accept(draft.folder, owner, job_id, submission)
        log.info("job=%s owner=%s accepted", job_id, owner)
        self.broker.send(job_id)
        return self.get(owner, job_id)

    @contextmanager
    def _folder(self, owner: str, job_id: str) -> Iterator[JobFolder]:
        missing = NoSuchJob("You have no such job. It may have been deleted, or have expired.")
        folder = self.store.find(owner, job_id)
        if folder is None:
            raise missing
        try:
            yield folder
        except FileNotFoundError:
            raise missing from None

    def _number(self, jobs: list[Job]) -> None:
        if queued := [job for job in jobs if job.state == "queued"]:
            places = {folder.id: place for place, folder in enumerate(self.store.waiting(), 1)}
            for job in queued:
                job.position = places.get(job.id, 1)


def id_for(owner: str, key: str) -> str:
    return hashlib.sha256(f"{owner}:{key}".encode()).hexdigest()[:24]


def describe(folder: JobFolder) -> Job:
    running = folder.is_running()  # before the result, or a job that ends in between would seem queued
    submission, attempt, result = folder.submission(), folder.attempt(), folder.result()
    fields: dict[str, Any] = {"state": "queued"}
    if result:
        fields = dict(result, started=attempt and attempt.started)
    elif running and attempt:
        fields = {"state": "running", "started": attempt.started, "progress": attempt.progress}
    return Job(id=folder.id, **dict(submission), **fields)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)
