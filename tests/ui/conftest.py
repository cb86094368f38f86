import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        # With no chromium on PATH, Playwright looks for its own.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def complaints():
    """Console errors and requests to other hosts. A test fails if it leaves any here."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, complaints):
    def refuse(route):
        complaints.append(f"outside request: {route.request.url}")
        route.abort()

    with browser.new_context(permissions=["clipboard-read"]) as context:
        context.set_default_timeout(90_000)
        context.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), refuse)
        context.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        context.on("weberror", lambda error: complaints.append(str(error.error)))
        yield context.new_page()
