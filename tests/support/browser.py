"""Starts the system's Chromium through Playwright, so that it can reach no host but this one."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)) as browser:
        yield browser
