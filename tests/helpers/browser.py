"""Starts headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def launch_browser():
    """Yield a Playwright browser. Skip the test if Playwright or Chromium isn't installed."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs `pip install playwright`")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs chromium on PATH")
    # Playwright's own flags turn off the browser's background traffic; this one lets it look up no host at all.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=flags)
