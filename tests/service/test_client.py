"""The client and `nanhunt submit`, against a running service whose jobs are the stand-in's."""

import json
import socket
import subprocess
import sys
from xml.etree import ElementTree

import httpx
import numpy as np
import onnx
import pytest

from nanhunt import BadInput, CouldNotFinish
from nanhunt_app import cli, client
from nanhunt_app.client import Client
from tests.service.harness import REPAIRED, TOKENS, bearer, until, write_program

RISKY = "report(risks=[{'code': 'headroom', 'message': 'Close to the limit.'}])"


@pytest.fixture
def arguments(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANHUNT_TOKEN", TOKENS["ann"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda source, *flags: ["submit", str(write_program(tmp_path, source)), "--url", service.url, *flags]


def all_jobs(service):
    return httpx.get(f"{service.url}/api/v1/jobs", headers=bearer()).json()


@pytest.mark.parametrize(
    ("source", "flags", "status", "words"),
    [
        ("report()", [], 0, "Fine."),
        (REPAIRED, [], 1, "sqrt received 0."),
        (RISKY, [], 0, "Fine."),
        (RISKY, ["--fail-on", "risk"], 1, "Close to the limit."),
        ("report('not_reproduced')", [], 3, "Fine."),
        ("from nanhunt import BadInput; raise BadInput('No graph.')", [], 2, "No graph."),
        ("raise MemoryError", [], 3, "ran out of memory"),
        ("report()", ["--loss", "banana"], 2, "loss"),
        ("report()", ["--token", "wrong"], 2, "refused the token"),
        ("report()", ["--url", "localhost"], 2, "http://"),
        ("#" * (3 << 20), [], 2, "limit of 2 MB"),
        ("", [], 2, "is empty"),
        ("hang()", ["--timeout", "0.1"], 3, "is cancelled"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_submit_exits_as_diagnose_does(arguments, capsys, source, flags, status, words):
    assert cli.run(arguments(source, *flags)) == status
    assert words in "".join(capsys.readouterr())


def test_submit_saves_every_output(arguments, tmp_path, capsys):
    flags = ["--json", "--out", "out", "--sarif", "ci/a.sarif", "--junit", "ci/a.xml", "--markdown", "ci/a.md"]
    assert cli.run(arguments(REPAIRED, *flags)) == 1
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "out/report.json").read_text())
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["fixed.pt", "report.html", "report.json"]
    assert json.loads((tmp_path / "ci/a.sarif").read_text())["version"] == "2.1.0"
    assert ElementTree.parse(tmp_path / "ci/a.xml").find(".//testcase") is not None
    assert "sqrt received 0" in (tmp_path / "ci/a.md").read_text()


def test_options_reach_the_job(arguments, capsys):
    flags = ["--json", "--optimizer", "adam", "--eps", "0", "--loss_scale", "2", "--time-budget", "9"]
    cli.run(arguments("report(run={'options': dict(order.options)})", *flags))
    expected = {"optimizer": "adam", "eps": 0, "loss_scale": 2, "time_budget": 9}
    assert expected.items() <= json.loads(capsys.readouterr().out)["run"]["options"].items()


def test_submit_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nanhunt_app", *arguments("report()")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "httpx" in imported and not imported & {"torch", "onnx", "onnxruntime", "gradio", "celery", "numpy"}


def test_a_terminated_submit_cancels_its_job(service, arguments):
    with subprocess.Popen(
        [sys.executable, "-m", "nanhunt_app", *arguments("hang()")], stderr=subprocess.PIPE
    ) as submit:
        assert any(b"repairing" in line for line in submit.stderr)
        submit.terminate()
        assert submit.wait(60) == 130
    until(lambda: all_jobs(service)[0]["state"] == "cancelled")


def test_an_unreachable_service_is_not_the_models_fault(arguments, capsys, monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT_S", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert cli.run(arguments("report()", "--url", f"http://127.0.0.1:{deaf.getsockname()[1]}")) == 3
    assert "Cannot reach the service" in capsys.readouterr().err


def test_a_lost_answer_and_a_full_queue_still_make_one_job(service, tmp_path, monkeypatch):
    deliver, faults = httpx.HTTPTransport.handle_request, ["lost", "full"]

    def flaky(transport, request):
        fault = faults.pop() if faults and request.method == "POST" else None
        if fault == "full":
            return httpx.Response(429, headers={"Retry-After": "0"})
        answer = deliver(transport, request)
        if fault == "lost":
            answer.close()
            raise httpx.ReadError("connection reset")
        return answer

    before, progress = len(all_jobs(service)), []
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", flaky)
    program = write_program(tmp_path, "report() #" + "x" * 200_000)
    report = service.client.diagnose(program, on_upload=lambda sent, size: progress.append(sent / size))
    assert report.verdict == "healthy" and faults == [] and len(all_jobs(service)) == before + 1
    assert 0 < progress[0] < 1 == progress[-1]


@pytest.mark.parametrize("name", ["weights.bin", "w" * 150])
def test_onnx_external_data_goes_along(service, tmp_path, name):
    weights = onnx.numpy_helper.from_array(np.ones(999, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weights]))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=name)
    (tmp_path / "unrelated.bin").touch()
    assert service.client.submit(tmp_path / "model.onnx").uploads == ["model.onnx", name]


def test_a_missing_file_is_bad_input(service, tmp_path):
    with pytest.raises(BadInput, match="No such file"):
        service.client.submit(tmp_path / "absent.onnx")


def test_a_service_cannot_write_outside_the_output_folder(service, tmp_path):
    job = service.finish(service.submit("report()")).model_copy(update={"files": ["../report.json"]})
    with pytest.raises(CouldNotFinish, match="outside"):
        service.client.download(job, tmp_path / "out")


def test_an_address_that_is_not_a_service_says_so(service):
    with Client(f"{service.url}/elsewhere", TOKENS["ann"]) as lost, pytest.raises(CouldNotFinish, match="404"):
        lost.job("any")
