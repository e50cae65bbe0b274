import os
import shutil

import pytest

from layertime.reports.figures.base import Plot


@pytest.fixture(scope="module")
def browser():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        (pytest.fail if os.environ.get("LAYERTIME_TEST_ALL") else pytest.skip)(
            "no Chromium on PATH"
        )
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes nearly all of a page's time. The im2col picture stays."""
    monkeypatch.setattr(
        Plot, "html", lambda plot, _: plot.interactive() if plot.interactive else ""
    )
