"""The playground's jobs, in a real browser."""

import json
import math
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.server.raw import begin, call
from tests.support.browser import CHROMIUM, chromium

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
expect.set_options(timeout=30_000)

PROMPT = "The river"
GREEDY = {"temperature": 0, "max_tokens": 10, "repetition_penalty": 1.1}
MARKUP = '<img src=x onerror=alert(1)> it\'s "$(echo 1)" `a` \\n'


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens a server's page, set to GREEDY. The page must raise no error, and ask for nothing from another host."""
    with closing(browser.new_context(permissions=["clipboard-read", "clipboard-write"])) as context:
        page, faults = context.new_page(), []

        def open_page(server):
            address = server.url.removesuffix("v1")
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
            page.goto(address)
            page.get_by_label("Temperature").fill("0")
            page.get_by_label("Max tokens").fill("10")
            page.get_by_label("Prompt").fill(PROMPT)
            return page

        yield open_page
        assert faults == []


def finished(page):
    expect(page.locator("#figures")).to_be_visible()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_tokens_are_coloured_and_an_alternative_is_a_click_away(visit, server, model):
    page, expected = visit(server), model.generate(PROMPT, logprobs=8, **GREEDY)
    page.get_by_role("button", name="Generate").click()
    finished(page)
    assert page.locator("#output").text_content() == PROMPT + expected.text
    tokens = page.locator(".token")
    shown = tokens.evaluate_all(
        "all => all.map(t => [+t.style.getPropertyValue('--p'), getComputedStyle(t).background])"
    )
    assert [p for p, _ in shown] == pytest.approx([math.exp(entry.logprob) for entry in expected.logprobs], abs=1e-4)
    assert min(shown)[1] != max(shown)[1]
    assert re.fullmatch(
        r"\d+ ms to first token [\d.]+ tokens/s 10 tokens, at the limit", " ".join(page.inner_text("#figures").split())
    )

    tokens.first.click()
    top = expected.logprobs[0].top
    expect(page.locator(".choice span:last-child")).to_have_text([f"{math.exp(p):.1%}" for _, p in top])
    rank = next(n for n, (token, _) in enumerate(top) if n and model.tokenizer.decode([token]).strip().isalpha())
    page.locator(".choice").nth(rank).click()
    branch = PROMPT + model.tokenizer.decode([top[rank][0]])
    expect(page.get_by_label("Prompt")).to_have_value(branch)
    finished(page)
    assert page.locator("#output").text_content() == branch + model.generate(branch, **GREEDY).text


def test_it_works_by_keyboard_on_a_narrow_screen(visit, server):
    page = visit(server)
    page.set_viewport_size({"width": 320, "height": 640})
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    finished(page)
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".token").nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".choice:enabled").first).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.keyboard.press("Enter")
    expect(page.get_by_label("Prompt")).not_to_have_value(PROMPT)


def test_a_chat_keeps_its_history_and_text_stays_text(visit, server, model):
    page, messages = visit(server), [{"role": "system", "content": "Be brief."}]
    page.get_by_label("Chat").check()
    page.get_by_label("System message").fill("Be brief.")
    for text in (MARKUP, "More"):
        page.get_by_label("Message", exact=True).fill(text)
        page.keyboard.press("Enter")
        finished(page)
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": model.chat(messages, **GREEDY).text})
    assert page.locator(".turn").all_text_contents() == [message["content"] for message in messages[1:]]

    page.get_by_label("Message", exact=True).fill("too long " * 100)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("context is 192")
    expect(page.get_by_label("Message", exact=True)).to_have_value("too long " * 100)
    expect(page.locator(".turn")).to_have_count(4)
    assert page.locator("img").count() == 0


def test_a_models_markup_stays_text(visit, server):
    page, logprobs = visit(server), {"tokens": [MARKUP], "token_logprobs": [-1], "top_logprobs": [{MARKUP: -1}]}
    choice = {"text": MARKUP, "delta": {"content": MARKUP, "reasoning": MARKUP}, "logprobs": logprobs}
    events = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=events))
    page.get_by_label("Prompt").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    page.locator(".token").click()
    assert page.locator("#output").text_content() == MARKUP * 2
    page.get_by_label("Chat").check()
    page.get_by_label("Message", exact=True).fill("a")
    page.keyboard.press("Enter")
    expect(page.locator(".turn.assistant")).to_have_text(MARKUP * 2)
    assert page.locator("img").count() == 0


def test_stop_cancels_the_request(visit, roomy_server):
    page = visit(roomy_server)
    page.get_by_label("Max tokens").fill("")
    page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"ignore_eos": True}))
    page.get_by_role("button", name="Generate").click()
    expect(page.locator(".token").first).to_be_attached()
    page.keyboard.press("Enter")  # the focus has moved to Stop
    expect(page.locator("#ending")).to_have_text("tokens, stopped")
    roomy_server.wait_until_idle()
    assert roomy_server.metrics()['npgpt_requests_total{route="/v1/completions",status="499"}'] == 1


def test_with_a_key_the_page_asks_for_it_and_its_code_makes_the_same_request(visit, start_server):
    key = {"NPGPT_API_KEY": "sesame"}
    with start_server(env=key) as server:
        assert call(server, None, "/v1/models", method="GET")[0] == 401
        page = visit(server)
        for typed, outcome in (("wrong", "refused"), ("sesame", None)):
            page.get_by_label("API key").fill(typed)
            page.keyboard.press("Enter")
            if outcome:
                expect(page.get_by_role("alert")).to_contain_text(outcome)
        expect(page.locator("#model")).to_contain_text("192 tokens")
        page.get_by_label("Temperature").fill("1.5")
        page.get_by_label("Seed").fill("5")
        page.get_by_label("Prompt").fill(MARKUP)
        page.keyboard.press("Control+Enter")
        finished(page)
        text = page.locator("#output").text_content().removeprefix(MARKUP)

        def run(language, *command):
            page.get_by_label(language, exact=True).check()
            page.get_by_role("button", name="Copy").click()
            code = page.evaluate("navigator.clipboard.readText()")
            assert "sesame" not in code
            environment = os.environ | key | {"no_proxy": "*", "NO_PROXY": "*", "PYTHONUTF8": "1"}
            return subprocess.run(
                [*command, "-c", code], env=environment, capture_output=True, check=True
            ).stdout.decode()

        assert json.loads(run("curl", "sh"))["choices"][0]["text"] == text
        assert run("Python", sys.executable) == text + "\n"


def test_only_the_pages_own_files_are_served(server):
    with closing(begin(server, None, "/", method="GET")) as connection:
        assert "default-src 'self'" in connection.getresponse().getheader("Content-Security-Policy")
    assert [call(server, None, path, method="GET")[0] for path in ("/__init__.py", "/index.html")] == [404, 404]
