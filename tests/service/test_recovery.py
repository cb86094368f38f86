"""Real processes and a real Redis, which are killed mid-job."""

import signal
import subprocess

import httpx
import psutil
import pytest

from tests.service.harness import REDIS_PASSWORD, TOKENS, until

SPLIT = ("redis", "worker", "web")
# Runs until the test makes a file, whose presence is all that the sandbox lets it see.
HELD = """
import os, time
while not os.path.exists({gate!r}):
    time.sleep(0.02)
report(summary="held")
"""


def hold(service):
    gate = service.root / "gate"
    return service.running(service.submit(HELD.format(gate=str(gate)))), gate.touch


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("victim", ["serve", *SPLIT])
def test_every_accepted_job_ends_once_after_a_kill(deploy, victim):
    service = deploy(*(["serve"] if victim == "serve" else SPLIT))
    held, release = hold(service)
    expected = {held: "held"} | {service.submit(f"report(summary={name!r})"): name for name in "abc"}
    children = psutil.Process(service.processes[victim].pid).children(recursive=True)
    service.kill(victim)
    until(lambda: all(map(is_gone, children)))
    if victim in ("redis", "worker"):
        assert httpx.get(f"{service.url}/readyz").status_code == 503
        expected[service.submit("report(summary='meanwhile')")] = "meanwhile"
    service.start(victim)
    release()
    assert {job_id: service.finish(job_id).summary for job_id in expected} == expected
    until(lambda: service.log().count(" done: ") >= len(expected))
    log = service.log()
    assert [log.count(f"job={job_id} owner=ann done") for job_id in expected] == [1] * len(expected)
    assert not any(secret in log for secret in (REDIS_PASSWORD, *TOKENS.values()))


def test_two_workers_share_the_queue_and_one_takes_over_from_the_other(deploy):
    service = deploy(*SPLIT)
    held, release = hold(service)
    service.start("worker2")
    assert service.finish(service.submit("report()")).state == "done"
    service.kill("worker")
    until(lambda: f"job={held} owner=ann started, attempt 2" in service.log())
    release()
    assert service.finish(held).summary == "held"


def test_a_stopping_worker_finishes_its_job_and_takes_no_other(deploy):
    service = deploy(*SPLIT, shutdown_grace_s=600)

    def check():
        return subprocess.run([*service.command, "worker", "--check"], env=service.environment).returncode

    held, release = hold(service)
    behind = service.submit("report()")
    assert check() == 0
    service.processes["worker"].terminate()
    until(lambda: "worker stopping" in service.log())
    assert check() == 3
    release()
    assert service.processes["worker"].wait(60) == 0
    assert [service.client.job(job_id).state for job_id in (held, behind)] == ["done", "queued"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_outlasts_the_grace_period_resumes_after_a_restart(deploy, stop):
    service = deploy("serve", shutdown_grace_s=0)
    held, release = hold(service)
    service.processes["serve"].send_signal(stop)
    assert service.processes["serve"].wait(60) == 0
    release()
    assert service.start().finish(held).summary == "held"
    assert "attempt 2" not in service.log() and "Traceback" not in service.log()
