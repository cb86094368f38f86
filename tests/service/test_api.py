import errno

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanhunt.options import Options
from nanhunt_app import jobs
from tests.service.harness import REPAIRED, bearer

JOBS = "/api/v1/jobs"
FILES = [("model", ("model.py", REPAIRED.encode())), ("batch", ("batch.npz", b"rows"))]


def post(http, files=FILES, headers=None, **options):
    return http.post(JOBS, files=files, data=options, headers=headers)


def finished(http):
    job_id = post(http).json()["id"]
    http.bench.supervisor.run(http.bench.store.find("ann", job_id))
    return f"{JOBS}/{job_id}"


def encoded(files):
    request = httpx.Request("POST", "http://localhost", files=files)
    return request.read(), {"Content-Type": request.headers["Content-Type"]}


def kept_files(http):
    return [path for path in http.bench.settings.data.rglob("*") if not path.is_dir()]


def test_an_upload_is_stored_whole_and_in_order(http):
    files = [("batch", ("z:0.npy", b"\r\n--z")), ("model", ("mödel 1.onnx", bytes(300_000))), ("batch", ("a.npy", b""))]
    answer = post(http, files, loss="mse", target="")
    job = answer.json()
    assert (answer.status_code, job["state"], job["position"], job["options"]["loss"]) == (202, "queued", 1, "mse")
    folder = http.bench.store.find("ann", job["id"])
    assert [(name, (folder.upload / name).read_bytes()) for name in job["uploads"]] == [file for _, file in files]


def test_a_job_from_upload_to_deletion(http):
    url = finished(http)
    job = http.get(url, params={"wait": 60}).json()
    assert (job["state"], job["verdict"], job["error"]) == ("done", "failing", None)
    assert http.get(JOBS).json() == [job]
    assert http.post(f"{url}/cancel").json() == job

    repaired, page = http.get(f"{url}/files/fixed.pt"), http.get(f"{url}/files/report.html")
    assert repaired.content == b"weights" and repaired.headers["content-disposition"].startswith("attachment")
    assert page.headers["content-type"].startswith("text/html") and "sandbox" in page.headers["content-security-policy"]
    for name in ("job.json", "..%2Fjob.json", "%2E%2E/upload/model.py"):
        assert http.get(f"{url}/files/{name}").status_code == 404

    assert http.delete(url).status_code == 204
    assert http.get(url).status_code == 404 and kept_files(http) == []


def test_places_in_the_queue_count_everyones_jobs_and_close_up(http):
    first, _, third = (post(http, headers=bearer(name)).json() for name in ("ann", "bob", "ann"))
    assert [job["position"] for job in http.get(JOBS).json()] == [3, 1]
    assert http.post(f"{JOBS}/{first['id']}/cancel").json()["state"] == "cancelled"
    assert http.get(f"{JOBS}/{third['id']}", params={"wait": 0.1}).json()["position"] == 2


def test_a_rerun_needs_no_upload_and_outlives_the_first_job(http):
    url = finished(http)
    again = http.post(f"{url}/rerun", json={"precision": "fp16"}).json()
    http.delete(url)
    assert again["options"]["precision"] == "fp16"
    assert (http.bench.store.find("ann", again["id"]).upload / "batch.npz").read_bytes() == b"rows"


def test_anothers_job_is_not_found(http):
    url = finished(http)
    calls = [("GET", ""), ("GET", "/files/report.json"), ("POST", "/cancel"), ("POST", "/rerun"), ("DELETE", "")]
    for method, tail in calls:
        assert http.request(method, url + tail, headers=bearer("bob"), json={}).status_code == 404
    assert http.get(JOBS, headers=bearer("bob")).json() == []
    assert http.get(url).json()["state"] == "done"


def test_a_key_makes_one_job_for_each_owner(http):
    ids = [post(http, headers=bearer(name) | {"Idempotency-Key": "k"}).json()["id"] for name in ("ann", "ann", "bob")]
    assert ids[0] == ids[1] != ids[2] and len(http.bench.store.jobs()) == 2


@pytest.mark.parametrize(
    ("files", "options", "words"),
    [
        (FILES, {"loss": "banana"}, "loss"),
        (FILES, {"colour": "red"}, "colour"),
        (FILES, {"seed": ["1", "2"]}, "given twice"),
        (FILES, {"target": "x" * 5000}, "over 4096 bytes"),
        (FILES, {f"field{n}": "1" for n in range(101)}, "more than 100 fields"),
        (FILES[1:], {}, "no model"),
        (FILES[1:], {"model": "model.onnx"}, "'model' is not a file"),
        ([], {"loss": "mse"}, "no model"),
        ([*FILES, ("weights", ("w.bin", b"1"))], {}, "'weights' cannot be a file"),
        ([*FILES, FILES[1]], {}, "Two files are named 'batch.npz'"),
        *(([("model", (name, b"1"))], {}, "file name") for name in ("../m", "/m", "a\\m", "..", ".", "m" * 201)),
    ],
)
def test_a_bad_request_names_its_fault_and_leaves_nothing(http, files, options, words):
    answer = post(http, files, **options)
    assert answer.status_code == 422 and words in answer.json()["detail"]
    assert kept_files(http) == []


@given(data=st.data())
def test_a_damaged_body_is_accepted_or_refused_but_breaks_nothing(http, data):
    body, headers = encoded(FILES)
    start = data.draw(st.integers(0, len(body)))
    end = data.draw(st.integers(start, len(body)))
    damaged = body[:start] + data.draw(st.binary(max_size=8)) + body[end:]
    assert http.post(JOBS, content=damaged, headers=headers).status_code in (202, 422)


def test_a_body_that_is_cut_short_makes_no_job(http):
    body, headers = encoded(FILES)
    assert "ends before" in http.post(JOBS, content=body[:-45], headers=headers).json()["detail"]


def test_an_oversize_body_is_refused_with_or_without_a_length(make_http):
    http = make_http(max_upload_mb=1)
    body, headers = encoded([("model", ("big", bytes(1 << 20)))])
    for content in (body, iter([body])):
        answer = http.post(JOBS, content=content, headers=headers)
        assert answer.status_code == 413 and "limit of 1 MB" in answer.json()["detail"]
    assert kept_files(http) == []


def test_too_many_files_are_refused(http, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_FILES", 1)
    assert "as one zip" in post(http).json()["detail"]


def test_a_full_queue_says_when_to_come_back(make_http):
    http = make_http(max_queued=1)
    first, refused = post(http), post(http)
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 0
    http.post(f"{JOBS}/{first.json()['id']}/cancel")
    assert post(http).status_code == 202
    assert 'nanhunt_refusals_total{status="429"} 1.0' in http.get("/metrics").text


def test_a_nearly_full_disk_refuses_uploads(make_http):
    assert post(make_http(min_free_mb=1 << 40)).status_code == 507


def test_a_disk_that_fills_during_an_upload_refuses_it(http, monkeypatch):
    def no_space(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("nanhunt_worker.store.sync", no_space)
    assert post(http).status_code == 507 and kept_files(http) == []


def test_readiness_needs_a_worker_and_health_does_not(http):
    del http.headers["Authorization"]
    assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200, 503, 401]
    with http.bench.store.on_duty():
        assert http.get("/readyz").json() == {"broker": True, "workers": 1}
        assert http.get("/readyz").status_code == 200


def test_metrics_count_jobs_by_state(http):
    finished(http), post(http), post(http)
    lines = http.get("/metrics").text.splitlines()
    assert {f'nanhunt_jobs{{state="{s}"}} {n}.0' for s, n in (("done", 1), ("queued", 2), ("failed", 0))} <= set(lines)


def test_openapi_describes_the_upload_with_every_option(http):
    submit = http.get("/api/v1/openapi.json").json()["paths"][JOBS]["post"]
    fields = submit["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert fields.keys() == {"model", "batch", *Options.model_fields}
    assert submit["security"] == [{"HTTPBearer": []}] and {"202", "413", "429"} <= submit["responses"].keys()
