"""Takes the README's picture of the playground.

python -m scripts.checks.screenshot docs/playground.png
"""

import sys

from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.server_process import serve

with serve("HuggingFaceTB/SmolLM2-135M-Instruct") as server, chromium() as browser:
    page = browser.new_page(viewport={"width": 1180, "height": 680}, device_scale_factor=1)
    page.goto(server.url.removesuffix("v1"))
    page.get_by_label("Seed").fill("4")
    page.get_by_label("Max tokens").fill("80")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#ending")).to_contain_text("tokens", timeout=60_000)
    expect(page.get_by_role("button", name="Generate")).to_be_enabled(timeout=60_000)
    page.locator(".token").nth(1).click()
    page.screenshot(path=sys.argv[1], full_page=True)
