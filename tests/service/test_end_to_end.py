"""The real engine, behind the command and inside the sandbox."""

import json
import shlex
import subprocess
import sys
from contextlib import closing

import httpx
import psutil
import pytest
import torch

from nanhunt import examples, rules
from nanhunt_app import cli
from nanhunt_app.jobs import Jobs
from nanhunt_worker.settings import Settings
from tests.service.harness import TOKENS, Deployment, bearer

COMMAND = [sys.executable, "-m", "nanhunt_app"]


class Chatty(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        print("a model may print")
        return x + 1


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("real"), ["serve"], real=True)) as deployment:
        yield deployment.start()


def findings(report):
    return [(culprit["cause"], culprit["op"], culprit["rows"]) for culprit in report["culprits"]], report["repair"]


def test_an_example_gives_the_same_findings_here_and_through_the_service(real, tmp_path, capsys):
    assert cli.run(["example", "gan", "--out", str(tmp_path / "an example")]) == 0
    _, _, *arguments = shlex.split(capsys.readouterr().out)
    reports = []
    for way in (["diagnose"], ["submit", "--url", real.url, "--token", TOKENS["ann"]]):
        done = subprocess.run(
            [*COMMAND, *way, *arguments, "--json", "--out", way[0]], cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 1, done.stderr
        reports.append(report := json.loads(done.stdout))
        assert torch.jit.load(tmp_path / way[0] / report["repair"]["model"])
    assert findings(reports[0]) == findings(reports[1])


@pytest.mark.parametrize("example", examples.EXAMPLES, ids=lambda example: example.name)
def test_each_example_is_built_and_repaired_in_the_sandbox(real, example):
    jobs = Jobs(Settings(data=real.root / "data"))  # its messages reach no one, so the reconciler has to step in
    job = real.finish(jobs.submit_example("ann", example.name).id)
    assert (job.state, job.verdict) == ("done", "failing"), job.error
    assert jobs.report("ann", job.id).repair


def test_neither_the_web_process_nor_the_worker_loads_torch_or_onnx(real):
    assert httpx.get(real.url, headers=bearer()).is_success
    libraries = [mapped.path for mapped in psutil.Process(real.processes["serve"].pid).memory_maps()]
    assert any("pydantic_core" in path for path in libraries)
    assert [path for path in libraries if "/torch/" in path or "/onnx" in path] == []


def test_what_a_model_prints_stays_out_of_the_json(tmp_path):
    torch.jit.script(Chatty()).save(tmp_path / "model.pt")
    torch.save(torch.ones(2), tmp_path / "x.pt")
    done = subprocess.run([*COMMAND, "diagnose", "model.pt", "x.pt", "--json"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and json.loads(done.stdout)["verdict"] == "healthy"
    assert b"a model may print" in done.stderr


def test_explain_prints_a_code_and_refuses_an_unknown_one(capsys):
    code = rules.codes()[0]
    assert cli.run(["explain", code]) == 0 and capsys.readouterr().out.strip() == rules.explain(code).strip()
    assert cli.run(["explain", "banana"]) == 2
