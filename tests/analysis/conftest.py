"""A real browser for the report, where there is one (chromium on PATH, or BPFIS_CHROMIUM)."""

import os
import shutil

import pytest

from bpfis.analysis.report.page import write_report

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = os.environ.get("BPFIS_CHROMIUM") or shutil.which("chromium")
    if not chromium:
        pytest.skip("no chromium on PATH or in BPFIS_CHROMIUM")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open a report. Any console message, script error or request for more fails the test."""
    path = tmp_path / "report.html"
    page = browser.new_page(offline=True)
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda sent: sent.url == path.as_uri() or trouble.append(sent.url))

    def show(data, link=""):
        """`data` is what to report, or a report's file."""
        if isinstance(data, os.PathLike):
            shutil.copy(data, path)
        else:
            write_report(data, path)
        page.goto("about:blank")
        page.goto(path.as_uri() + link)
        page.locator("main").wait_for()
        return page

    yield show
    page.close()
    assert not trouble
