"""The worker: a Celery consumer that runs jobs one at a time, and a reconciler that re-sends lost ones."""

import logging
import threading
import time
from datetime import timedelta

from celery.worker import state as celery_state

from nanhunt.errors import CouldNotFinish
from nanhunt_worker.broker import TASK, Broker
from nanhunt_worker.launcher import Launcher
from nanhunt_worker.settings import Settings
from nanhunt_worker.store import Store
from nanhunt_worker.supervisor import Supervisor

RECONCILE_S = 2
SWEEP_S = 600

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings) -> None:
        """Raises CouldNotFinish if jobs cannot be confined. The slow imports go on in the background."""
        self._settings, self._store, self._broker = settings, Store(settings.data), Broker(settings)
        self._launcher = Launcher(settings)
        self._supervisor = Supervisor(settings, self._store, self._launcher)
        self._busy = threading.Lock()
        self._stopping = threading.Event()
        if settings.allow_unconfined:
            log.warning("NANHUNT_ALLOW_UNCONFINED is set: any upload can run any code as this user")

    def run(self) -> None:
        """Work until stop() or a KeyboardInterrupt, then finish or hand back the running job."""
        try:
            self._launcher.warm()
            consumer = self._start_consumer()
            with self._store.on_duty():
                log.info("worker ready, on device %s", self._settings.device)
                self._keep_house(consumer)
        finally:
            self.stop()
            log.info("worker stopping")
            with self._busy:
                self._launcher.close()

    def stop(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            celery_state.should_stop = 0  # the exit code with which Celery's loop ends
            self._supervisor.wind_down()

    def _start_consumer(self) -> threading.Thread:
        celery = self._broker.celery
        celery.set_default()  # where the consumer's thread looks for tasks
        celery.task(name=TASK, shared=False)(self._run_up_to)
        controller = celery.WorkController(
            pool="solo", concurrency=1, without_gossip=True, without_mingle=True, without_heartbeat=True
        )
        consumer = threading.Thread(target=controller.start, name="celery", daemon=True)
        consumer.start()
        return consumer

    def _run_up_to(self, job_id: str) -> None:
        """The Celery task. An older job that no one is running has lost its message, so it goes first."""
        with self._busy:
            queue = self._store.unfinished()
            ids = [job.id for job in queue]
            for job in queue[: ids.index(job_id) + 1] if job_id in ids else []:
                if self._stopping.is_set():
                    return
                try:
                    self._supervisor.run(job)
                except OSError as error:
                    log.error("job=%s stays in the queue, as its end could not be recorded: %s", job.id, error)

    def _keep_house(self, consumer: threading.Thread) -> None:
        next_sweep = 0.0
        while not self._stopping.is_set():
            if not consumer.is_alive():
                raise CouldNotFinish("The Celery consumer stopped. The log above says why.")
            if not self._busy.locked() and (waiting := self._store.waiting()):
                self._broker.send(waiting[-1].id)
            if time.monotonic() > next_sweep:
                self._store.sweep(timedelta(days=self._settings.retention_days))
                next_sweep = time.monotonic() + SWEEP_S
            self._stopping.wait(RECONCILE_S)
