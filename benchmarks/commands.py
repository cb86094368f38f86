"""The command line, cold and through a service that is started here, on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from benchmarks.measure import medians
from benchmarks.table import Job, Row, Settings, against, at_most
from nanhunt import examples
from nanhunt_app.cli.status import Status
from nanhunt_app.client import Client

HEAVY = {"torch", "onnx", "onnxruntime", "gradio"}
START_LIMIT_S = 180
# The caller's own settings could point at a real broker.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("NANHUNT_")}
_NANHUNT = (sys.executable, "-m", "nanhunt_app")


def warm_service(settings: Settings) -> Iterator[Job]:
    for name in ("rmse", "softplus", "raw_memory")[: 1 if settings.quick else None]:  # one in each format
        yield f"The example {name}", partial(_warm_service, examples.find(name), settings)


def light_imports(settings: Settings) -> Iterator[Job]:
    def of_submit() -> list[Row]:
        with _service(settings.device) as (url, folder):
            return _imports(Status.FAILING, "submit", *examples.build("rmse", folder), "--url", url, "--out", folder)

    yield "`nanhunt --help`", partial(_imports, Status.HEALTHY, "--help")
    yield "`nanhunt submit`, to its end", of_submit


def _warm_service(example: examples.Example, settings: Settings) -> list[Row]:
    with _service(settings.device) as (url, folder), Client(url) as client:
        files, out = examples.build(example.name, folder), folder / "out"
        flags: list[str | Path] = [
            *files,
            *(f"--{name}={value}" for name, value in example.options.items()),
            "--out",
            out,
        ]
        options: dict[str, Any] = dict(example.options)
        contenders: dict[str, Callable[[], object]] = {
            "cold": partial(_run, Status.FAILING, "diagnose", *flags, "--device", settings.device),
            "warm": partial(client.diagnose, *files, out=out, **options),
            "command": partial(_run, Status.FAILING, "submit", *flags, "--url", url),
        }
        cold, warm, command = medians(contenders, 1 + settings.rounds(2)).values()
    measure = f"A small {files[0].suffix} job on a warm service, against a cold `nanhunt diagnose`"
    beside = f"with the start of `nanhunt submit` itself {command / cold:.2f}×"
    return [at_most(measure, warm / cold, 0.25, against(warm, cold), beside)]


def _imports(expected: Status, *arguments: str | Path) -> list[Row]:
    log = _run(expected, *arguments, PYTHONPROFILEIMPORTTIME="1")
    packages = re.findall(r"^import time: +\d.*\| +(\w+)", log, re.MULTILINE)
    heavy = sorted(HEAVY.intersection(packages))
    measured = f"{', '.join(heavy) or 'none'} ({len(packages)} modules in all)"
    return [Row("Imports of torch, onnx or gradio", measured, "none", bool(packages) and not heavy)]


def _run(expected: Status, *arguments: str | Path, **variables: str) -> str:
    """What the command wrote to standard error."""
    ended = subprocess.run([*_NANHUNT, *arguments], env=_ENVIRONMENT | variables, capture_output=True, text=True)
    if ended.returncode != expected:
        raise RuntimeError(f"nanhunt {arguments[0]} exited {ended.returncode}: {ended.stderr[-500:]}")
    return ended.stderr


@contextmanager
def _service(device: str) -> Iterator[tuple[str, Path]]:
    """Its address, and a scratch folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as output:
        command = [*_NANHUNT, "serve", "--host", "127.0.0.1", "--port", str(port), "--data", f"{scratch}/data"]
        environment = _ENVIRONMENT | {"NANHUNT_DEVICE": device}
        with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
            try:
                if not _becomes_ready(url := f"http://127.0.0.1:{port}", process):
                    raise RuntimeError(f"the service did not start: {log.read_text()[-500:]}")
                yield url, Path(scratch)
            finally:
                process.terminate()


def _becomes_ready(url: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_LIMIT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/readyz").is_success:
                return True
        time.sleep(0.2)
    return False
