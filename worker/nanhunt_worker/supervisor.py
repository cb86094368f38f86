"""Run one job in a child, hold it to its limits, and record how it ended."""

import errno
import logging
import math
import secrets
import signal
import time
from contextlib import suppress

from nanhunt.options import Options
from nanhunt_worker import harvest
from nanhunt_worker.child.protocol import DISK_FULL, Order
from nanhunt_worker.disk import remove
from nanhunt_worker.launcher import Launcher, ServerLost
from nanhunt_worker.records import Attempt, Result, Submission
from nanhunt_worker.settings import MB, Settings
from nanhunt_worker.store import JobFolder, Store

MAX_ATTEMPTS = 3
POLL_S = 0.05
SEARCH_SHARE = 0.8  # of the time limit; the rest is for saving and verifying the best repair so far

log = logging.getLogger(__name__)


class HandedBack(Exception):
    """The worker is stopping, so the job goes back to the queue."""


class Supervisor:
    def __init__(self, settings: Settings, store: Store, launcher: Launcher) -> None:
        self._settings, self._store, self._launcher = settings, store, launcher
        self._hand_back_at = math.inf

    def wind_down(self) -> None:
        """Give the running job the grace period, from any thread."""
        self._hand_back_at = time.monotonic() + self._settings.shutdown_grace_s

    def run(self, job: JobFolder) -> None:
        """Bring the job to its end, unless another worker has it. Safe to call any number of times."""
        with suppress(FileNotFoundError), job.claim() as mine:  # its owner may delete it at any time
            if not mine:
                return
            if result := job.result():  # a worker was killed between the two halves of finishing
                self._store.finish(job, result)
                return
            try:
                result = self._attempt(job)
            except (HandedBack, ServerLost) as reason:
                log.warning("job=%s goes back to the queue: %s", job.id, reason)
                return
            except Exception as error:
                result = _mishap(job, error)
            finally:
                remove(job.work)
            if result.state != "done":
                remove(job.files)
            self._store.finish(job, result)
            log.info("job=%s owner=%s %s: %r", job.id, job.owner, result.state, result.verdict or result.error)

    def _attempt(self, job: JobFolder) -> Result:
        if job.is_unwanted():
            return Result(state="cancelled")
        tried = earlier.number if (earlier := job.attempt()) else 0
        if tried >= MAX_ATTEMPTS:
            return _failed(f"Its worker died under this job {tried} times, so it was given up. Try a smaller batch.")
        attempt = Attempt(number=tried + 1)
        job.note(attempt)
        log.info("job=%s owner=%s started, attempt %d", job.id, job.owner, attempt.number)
        order = self._order(job, job.submission())
        try:
            self._launcher.start(order)
            return self._watch(job, attempt, order)
        except HandedBack:
            job.note(Attempt(number=tried))  # no fault of the job's
            raise
        finally:
            self._launcher.kill()

    def _order(self, job: JobFolder, submission: Submission) -> Order:
        order = Order(
            upload=job.upload,
            names=submission.uploads,
            example=submission.example,
            options=self._fit(submission.options),
            scratch=job.work / secrets.token_hex(4),  # a killed worker's child may outlive it by a moment
            max_file_bytes=self._settings.max_output_mb * MB,
        )
        remove(job.work)
        for folder in (job.work, order.scratch, order.out, order.temp):
            folder.mkdir(exist_ok=True)
        return order

    def _fit(self, options: Options) -> Options:
        """A job runs on its worker's GPU, whichever it asked for, and stops searching before its time is up."""
        own = self._settings.device
        takes_own = options.device == "auto" or (options.device != "cpu" and own.startswith("cuda"))
        budget = min(options.time_budget or math.inf, SEARCH_SHARE * self._settings.job_timeout_s)
        return options.model_copy(update={"device": own if takes_own else options.device, "time_budget": budget})

    def _watch(self, job: JobFolder, attempt: Attempt, order: Order) -> Result:
        limits = self._settings
        deadline = time.monotonic() + limits.job_timeout_s
        least_free = min(limits.min_free_mb * MB, self._store.free_bytes()) / 2
        while (status := self._launcher.wait(POLL_S)) is None:
            if job.is_unwanted():
                return Result(state="cancelled")
            if time.monotonic() > self._hand_back_at:
                raise HandedBack("the worker is stopping")
            if time.monotonic() > deadline:
                return _failed(
                    f"The job passed the time limit of {limits.job_timeout_s:g} s while {attempt.progress.stage}. "
                    "Try a smaller batch, or ask the operator to raise NANHUNT_JOB_TIMEOUT_S."
                )
            if self._launcher.resident_bytes() > limits.job_memory_mb * MB:
                return _failed(
                    f"The job passed the memory limit of {limits.job_memory_mb} MB. "
                    "Try a smaller batch, or ask the operator to raise NANHUNT_JOB_MEMORY_MB."
                )
            if self._store.free_bytes() < least_free:
                return _failed(DISK_FULL)
            if (progress := harvest.read_progress(order)) and progress != attempt.progress:
                attempt.progress = progress
                job.note(attempt, durable=False)
        if status != 0 and self._store.free_bytes() < MB:  # the child had no room even to say so
            return _failed(DISK_FULL)
        return _conclude(job, order, status)


def _conclude(job: JobFolder, order: Order, status: int) -> Result:
    ending = harvest.read_ending(order) if status == 0 else None
    if ending is None or ending.state == "failed":
        log.warning("job=%s ended with status %d, and last printed %r", job.id, status, harvest.read_log_tail(order))
    if ending and ending.state == "done":
        return harvest.publish(order, job.files)
    if ending:
        return Result(state=ending.state, error=ending.error)
    if status == -signal.SIGKILL:
        return _failed("The job was killed, most likely because the machine ran out of memory. Try a smaller batch.")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return _failed(f"The job crashed ({cause}). Check that the model loads and runs without nanhunt.")


def _mishap(job: JobFolder, error: Exception) -> Result:
    if job.is_unwanted():
        return Result(state="cancelled")
    if isinstance(error, harvest.Unusable):
        return _failed(f"The job's output was refused: {error}.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return _failed(DISK_FULL)
    log.error("job=%s broke its supervisor", job.id, exc_info=error)
    return _failed("The worker failed. Its log has the details under the job's id.")


def _failed(error: str) -> Result:
    return Result(state="failed", error=error)
