"""The data folder, which is the only truth about jobs.

jobs/OWNER/ID/   job.json, upload/, lock, attempt.json, cancel, work/, files/, result.json
queue/ID         a link to each unfinished job, whose age gives the order
incoming/        uploads that are not jobs yet
form/            files dropped on the form
workers/         a file for each worker, locked while it lives
trash/           folders on their way out
"""

import errno
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from nanhunt_worker.disk import is_locked, remove, sync, try_lock, write_atomically
from nanhunt_worker.records import Attempt, Result, Submission, now

JOB_ID = re.compile(r"[0-9a-f]{24}")
ABANDONED_AFTER_S = 6 * 3600

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class JobFolder:
    """One job. Any method may raise FileNotFoundError, since its owner can delete it at any time."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def owner(self) -> str:
        return self.path.parent.name

    @property
    def upload(self) -> Path:
        return self.path / "upload"

    @property
    def work(self) -> Path:
        return self.path / "work"

    @property
    def files(self) -> Path:
        return self.path / "files"

    def submission(self) -> Submission:
        return Submission.model_validate_json((self.path / "job.json").read_bytes())

    def attempt(self) -> Attempt | None:
        return self._read("attempt.json", Attempt)

    def result(self) -> Result | None:
        return self._read("result.json", Result)

    def note(self, attempt: Attempt, durable: bool = True) -> None:
        write_atomically(self.path / "attempt.json", attempt.model_dump_json(), durable)

    def claim(self) -> AbstractContextManager[bool]:
        """Only the holder of the claim may run or finish the job."""
        return try_lock(self.path / "lock")

    def is_running(self) -> bool:
        # Asking about the lock takes it for an instant, so leave a job that is yet to start alone.
        return (self.path / "attempt.json").exists() and is_locked(self.path / "lock")

    def ask_to_cancel(self) -> None:
        (self.path / "cancel").touch()

    def is_unwanted(self) -> bool:
        return (self.path / "cancel").exists() or not self.path.exists()

    def _read(self, name: str, kind: type[Record]) -> Record | None:
        try:
            return kind.model_validate_json((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return None  # torn by a power cut, so it counts as never written


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folders = [root / name for name in ("jobs", "queue", "incoming", "form", "workers", "trash")]
        for folder in folders:
            folder.mkdir(mode=0o700, exist_ok=True)
        self._jobs, self._queue, self._incoming, self.form, self._workers, self._trash = folders

    def find(self, owner: str, job_id: str) -> JobFolder | None:
        path = self._jobs / owner / job_id
        return JobFolder(path) if JOB_ID.fullmatch(job_id) and path.is_dir() else None

    def jobs(self, owner: str = "*") -> list[JobFolder]:
        return [JobFolder(path) for path in self._jobs.glob(f"{owner}/*")]

    def unfinished(self) -> list[JobFolder]:
        """Queued and running jobs, oldest first."""
        found = []
        for link in self._queue.iterdir():
            with suppress(FileNotFoundError):
                if link.exists():
                    found.append((link.lstat().st_mtime_ns, self._jobs.joinpath(*link.readlink().parts[-2:])))
        return [JobFolder(path) for _, path in sorted(found)]

    def waiting(self) -> list[JobFolder]:
        return [job for job in self.unfinished() if not job.is_running()]

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    @contextmanager
    def draft(self) -> Iterator[JobFolder]:
        """A folder to fill with uploads, which vanishes unless it is accepted."""
        draft = JobFolder(self._incoming / secrets.token_hex(12))
        try:
            draft.upload.mkdir(parents=True)
            yield draft
        finally:
            remove(draft.path)

    def accept(self, draft: JobFolder, owner: str, job_id: str, submission: Submission) -> JobFolder:
        """Turn a draft into a job with one rename. If the job exists already, it stays as it is."""
        job = JobFolder(self._jobs / owner / job_id)
        for path in (*draft.upload.iterdir(), draft.upload):
            sync(path)
        (draft.path / "lock").touch()
        write_atomically(draft.path / "job.json", submission.model_dump_json())
        job.path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):  # the link comes first, so that no job is ever missing from the queue
            (link := self._queue / job_id).symlink_to(Path("..", self._jobs.name, owner, job_id))
            os.utime(link, ns=(time.time_ns(),) * 2, follow_symlinks=False)  # the kernel's own stamp is too coarse
        sync(self._queue)
        try:
            draft.path.rename(job.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        sync(job.path.parent)
        return job

    def finish(self, job: JobFolder, result: Result) -> None:
        """End a job whose claim the caller holds. A job that has a result keeps it."""
        if job.result() is None:
            write_atomically(job.path / "result.json", result.model_dump_json())
        (self._queue / job.id).unlink(missing_ok=True)

    def delete(self, job: JobFolder) -> None:
        doomed = job.path.rename(self._trash / secrets.token_hex(12))
        (self._queue / job.id).unlink(missing_ok=True)
        remove(doomed)

    def sweep(self, retention: timedelta) -> None:
        """Remove expired jobs, and what killed processes left behind."""
        for job in self.jobs():
            if (result := job.result()) and now() - result.finished > retention:
                with suppress(FileNotFoundError):
                    self.delete(job)
        leftovers = [
            *self._incoming.iterdir(),
            *self.form.iterdir(),
            *(link for link in self._queue.iterdir() if not link.exists()),
            *(path for path in self._workers.iterdir() if not is_locked(path)),
        ]
        for path in [*filter(_is_abandoned, leftovers), *self._trash.iterdir()]:
            remove(path)

    @contextmanager
    def on_duty(self) -> Iterator[None]:
        """Count the caller as a live worker."""
        path = self._workers / f"{socket.gethostname()}@{secrets.token_hex(8)}"
        path.touch()
        try:
            while True:
                with try_lock(path) as held:
                    if held:  # else live_workers() was looking at it
                        yield
                        return
        finally:
            remove(path)

    def live_workers(self, host: str = "*") -> int:
        return sum(map(is_locked, self._workers.glob(f"{host}@*")))


def _is_abandoned(path: Path) -> bool:
    try:
        return all(time.time() - part.lstat().st_mtime > ABANDONED_AFTER_S for part in (path, *path.rglob("*")))
    except FileNotFoundError:
        return False
