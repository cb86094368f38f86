"""The form in Chromium, with the test as the worker."""

import re
import secrets

import pytest
from playwright.sync_api import expect

from nanhunt.options import Options
from nanhunt.progress import Progress
from nanhunt_worker.settings import MB, Settings
from tests.render import reports
from tests.ui.staging import Stage
from tests.ui.steps import choose, clipboard, press, report_of, upload

SECRETS = {owner: secrets.token_hex(16) for owner in ("vision", "speech")}
TEMPLATES = "${document.body.dataset.injected=1} {{value}} @children "


@pytest.fixture(scope="module")
def running_stage(tmp_path_factory):
    tokens = ",".join(f"{owner}:{secret}" for owner, secret in SECRETS.items())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", "")  # the app sets it, and other tests should not inherit that
        stage = Stage(Settings(data=tmp_path_factory.mktemp("data"), tokens=tokens, max_upload_mb=1), "vision")
        stage.start()
        yield stage
        stage.stop()


@pytest.fixture
def stage(running_stage, page):
    """With no jobs, and the page signed in."""
    for job in running_stage.jobs.history("vision"):
        running_stage.jobs.delete("vision", job.id)
    page.request.post(f"{running_stage.url}/sign-in", form={"token": SECRETS["vision"]})
    return running_stage


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "net.pt", tmp_path / "rows.npz"]
    for path in paths:
        path.write_text(path.name)
    return paths


def open_finished(page, stage, report):
    job_id = stage.queue()
    stage.finish(job_id, report)
    page.goto(f"{stage.url}/?job={job_id}")
    expect(report_of(page).get_by_role("heading", level=1)).to_be_visible()
    return job_id


def test_a_job_shows_its_place_then_its_progress_then_its_report(page, stage, files):
    stage.queue()
    page.goto(stage.url)
    upload(page, *files)
    choose(page, "precision", "fp16")
    press(page, "Diagnose")
    expect(page.get_by_text("number 2 in the queue")).to_be_visible()
    job = stage.newest()
    assert (job.uploads, job.options) == (["net.pt", "rows.npz"], Options(precision="fp16"))
    expect(page).to_have_url(f"{stage.url}/?job={job.id}")

    with stage.running(job.id, Progress(stage="repairing", detail="Trying softplus", trials=3)):
        expect(page.locator("[aria-current=step]")).to_contain_text("Repairing")
        expect(page.locator(".progress")).to_contain_text(re.compile("Trying softplus.*3 trials so far", re.DOTALL))
        stage.finish(job.id, reports.failing())
    expect(report_of(page).get_by_role("heading", level=1)).to_have_text(reports.failing().summary)
    expect(report_of(page).locator("footer")).to_be_visible()
    page.wait_for_function(
        "frame => frame.clientHeight >= frame.contentDocument.body.offsetHeight",
        arg=page.locator("iframe.report").element_handle(),
    )


def test_files_can_be_dropped_one_after_the_other(page, stage):
    page.goto(stage.url)
    make_drop = "name => { const drop = new DataTransfer(); drop.items.add(new File([name], name)); return drop }"
    for name, zone in (("net.pt", "#files > button"), ("rows.npz", "#files .file-preview")):
        page.dispatch_event(zone, "drop", {"dataTransfer": page.evaluate_handle(make_drop, name)})
        expect(page.locator(".file-preview").get_by_label(name, exact=True)).to_be_visible()
    press(page, "Diagnose")
    expect(page.get_by_text("in the queue")).to_be_visible()
    assert stage.newest().uploads == ["net.pt", "rows.npz"]


def test_every_option_has_a_control_with_its_help(page, stage):
    page.goto(stage.url)
    press(page, "More options")
    for field in Options.model_fields.values():
        expect(page.get_by_text(field.description, exact=True)).to_be_visible()


def test_the_lines_that_save_the_files_can_be_copied(page, stage):
    page.goto(stage.url)
    press(page, "Copy")
    assert 'torch.export.save(program, "model.pt2")\ntorch.save(' in clipboard(page)


def test_an_example_starts_and_is_cancelled_from_the_keyboard(page, stage):
    page.goto(stage.url)
    page.get_by_role("button", name="A GAN").press("Enter")
    page.get_by_role("button", name="Cancel").press("Enter")
    expect(page.get_by_role("heading", name="Cancelled")).to_be_visible()
    job = stage.newest()
    assert (job.example, job.options.precision, job.state) == ("gan", "fp16", "cancelled")


def test_refusals_appear_beside_the_upload_and_lose_nothing(page, stage, files, tmp_path):
    page.goto(stage.url)
    beside_upload = page.locator("#files ~ * [role=alert]:visible")
    press(page, "Diagnose")
    expect(beside_upload).to_contain_text("No file was given. Upload a model")

    (tmp_path / "huge.pt").write_bytes(bytes(MB + 1))
    page.locator("#files input[type=file]").set_input_files(tmp_path / "huge.pt")
    expect(beside_upload.first).to_contain_text("limit of 1 MB. Run nanhunt diagnose")

    upload(page, *files)
    press(page, "More options")
    page.get_by_role("textbox", name=re.compile("^lr")).fill("1e-3")
    press(page, "Diagnose")
    expect(beside_upload).to_contain_text("lr can only be used with an optimizer")

    choose(page, "optimizer", "adam")
    press(page, "Diagnose")
    expect(page.get_by_text("in the queue")).to_be_visible()
    assert stage.newest().options == Options(optimizer="adam", lr=1e-3)
    stage.end(stage.newest().id, state="rejected", error="It holds only weights. Export it.")
    expect(beside_upload).to_contain_text("It holds only weights. Export it.")
    expect(page.locator(".file-preview tr")).to_have_count(2)


def test_a_failed_job_says_why(page, stage):
    job_id = stage.queue()
    stage.end(job_id, state="failed", error="It ran past the time limit.")
    page.goto(f"{stage.url}/?job={job_id}")
    expect(page.get_by_role("alert")).to_contain_text("It ran past the time limit.")


def test_a_job_runs_again_with_other_options_and_no_upload(page, stage, files):
    first = stage.jobs.submit("vision", files, {"loss": "mse", "seed": 7})
    stage.finish(first.id, reports.healthy())
    page.goto(f"{stage.url}/?job={first.id}")
    press(page, "Run again")
    choose(page, "precision", "bf16")
    press(page, "Diagnose")
    expect(page.get_by_text("in the queue")).to_be_visible()
    second = stage.newest()
    assert (second.uploads, second.options) == (first.uploads, Options(loss="mse", seed=7, precision="bf16"))
    expect(page).to_have_url(re.compile(second.id))
    page.go_back()
    expect(report_of(page).get_by_text("All values are finite.")).to_be_visible()


def test_a_link_survives_a_restart(page, stage):
    open_finished(page, stage, reports.failing())
    press(page, "Copy link")
    link = clipboard(page)
    page.goto("about:blank")
    stage.stop()
    stage.start()
    page.goto(link)
    expect(report_of(page).get_by_role("heading", level=1)).to_have_text(reports.failing().summary)


def test_an_open_page_follows_its_job_through_a_restart(page, stage, complaints):
    job_id = stage.queue()
    page.goto(f"{stage.url}/?job={job_id}")
    expect(page.get_by_text("in the queue")).to_be_visible()
    with page.expect_event("requestfailed"):
        stage.stop()
    stage.finish(job_id, reports.healthy())
    stage.start()
    expect(report_of(page).get_by_text("All values are finite.")).to_be_visible()
    complaints[:] = [text for text in complaints if not re.search("ERR_CONNECTION|Failed to fetch", text)]


def test_the_history_opens_and_deletes_jobs(page, stage):
    kept = stage.queue()
    stage.finish(kept, reports.healthy())
    open_finished(page, stage, reports.failing())
    page.on("dialog", lambda dialog: dialog.accept())
    page.locator(".history li", has_text="Failing").get_by_role("button", name="Delete").click()
    expect(page).to_have_url(f"{stage.url}/")
    assert [job.id for job in stage.jobs.history("vision")] == [kept]
    page.locator(".history").get_by_role("link").click()
    expect(report_of(page).get_by_text("All values are finite.")).to_be_visible()


def test_signing_in_leads_back_to_the_link_and_only_to_ones_own_jobs(page, stage):
    job_id = open_finished(page, stage, reports.failing())

    def come_back_as(owner):
        press(page, "Sign out")
        page.wait_for_url("**/sign-in")
        page.goto(f"{stage.url}/?job={job_id}")
        page.get_by_label("Token").fill(SECRETS[owner])
        press(page, "Sign in")

    come_back_as("speech")
    expect(page.get_by_role("alert")).to_contain_text("You have no such job")
    expect(page.locator(".history")).to_have_count(0)
    assert page.request.get(f"{stage.url}/report/{job_id}").status == 404

    come_back_as("vision")
    with page.expect_download() as download:
        report_of(page).get_by_role("link", name="report.html").click()
    assert reports.failing().summary in download.value.path().read_text(encoding="utf-8")


def test_hostile_names_stay_text(page, stage, tmp_path):
    hostile = TEMPLATES + reports.HOSTILE
    file = tmp_path / f'{TEMPLATES}"><img data-injected=1 src=x>.pt'
    file.touch()
    rejected, done = (stage.jobs.submit("vision", [file], {"target": hostile[:200]}).id for _ in range(2))

    def expect_only_text(place):
        expect(page.locator(place)).to_contain_text(TEMPLATES + reports.HOSTILE[:80])
        assert not any(frame.query_selector("[data-injected]") for frame in page.frames)

    page.goto(f"{stage.url}/?job={rejected}")
    with stage.running(rejected, Progress(stage="tracing", detail=hostile)):
        expect_only_text(".progress")
        stage.end(rejected, state="rejected", error=hostile)
    expect_only_text("[role=alert]:visible")

    stage.finish(done, reports.poisoned(reports.failing()))
    page.goto(f"{stage.url}/?job={done}")
    expect(report_of(page).get_by_role("heading", level=1)).to_contain_text("<img data-injected=1")
    expect_only_text(".history")
