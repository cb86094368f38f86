"""The commands in examples/ci, run as a CI job would run them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.service.harness import REPAIRED, TOKENS

EXAMPLES = Path(__file__).parents[2] / "examples/ci"


@pytest.fixture
def run(service, tmp_path):
    def run(command, source=REPAIRED, token=TOKENS["ann"]):
        (tmp_path / "model.onnx").write_text(source)
        (tmp_path / "batch.npz").write_text("rows")
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "NANHUNT_URL": service.url,
            "NANHUNT_TOKEN": token,
            "GITHUB_STEP_SUMMARY": "summary.md",
        }
        return subprocess.run(command, shell=True, cwd=tmp_path, env=environment).returncode

    return run


def test_the_github_workflow_writes_what_it_uploads(run, tmp_path):
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["diagnose"]["steps"]
    diagnose, upload_sarif, _ = steps[-3:]
    assert run(diagnose["run"]) == 1
    assert (tmp_path / upload_sarif["with"]["sarif_file"]).exists()
    assert "sqrt received 0" in (tmp_path / "summary.md").read_text()


def test_the_gitlab_job_writes_what_it_reports(run, tmp_path):
    job = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())["nanhunt"]
    assert run(*job["script"]) == 1
    assert (tmp_path / job["artifacts"]["reports"]["junit"]).exists()


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_curl_script_exits_as_submit_does(run, tmp_path):
    command = f"sh '{EXAMPLES}/curl.sh' model.onnx batch.npz -F precision=fp16"
    assert run(command, "report(); assert order.options.precision == 'fp16'") == 0
    assert run(command) == 1 and (tmp_path / "nanhunt-out/fixed.pt").read_bytes() == b"weights"
    assert run(command, "import nanhunt; raise nanhunt.BadInput('No graph.')") == 2
    assert run(command, token="wrong") == 2
    assert run(command, "raise MemoryError") == 3
