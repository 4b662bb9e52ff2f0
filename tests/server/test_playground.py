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
from tests.support.browser import CHROMIUM, ScriptedReplies, chromium
from tests.support.tiny import TINY

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
expect.set_options(timeout=30_000)

PROMPT = "The river"
GREEDY = {"temperature": 0, "max_tokens": 10}
PHONE, DESKTOP = {"width": 390, "height": 720}, {"width": 1180, "height": 600}
KEY = "sesame"
MARKUP = '<img src=x onerror=alert(1)> it\'s "$(echo 1)" `a` \\n'

at_both_sizes = pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])


@pytest.fixture(scope="module")
def keyed_server(start_server):
    with start_server(env={"NPGPT_API_KEY": KEY}) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def context(browser):
    with closing(browser.new_context(permissions=["clipboard-read", "clipboard-write"])) as shared:
        yield shared


@pytest.fixture
def visit(context):
    """Opens a server's page, set to GREEDY. The page must raise no error, and ask for nothing from another host."""
    with closing(context.new_page()) as page:
        faults = []

        def open_page(server, size=DESKTOP):
            page.set_viewport_size(size)
            address = server.url.removesuffix("v1")
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
            page.goto(address)
            expect(page.locator("#code")).not_to_be_empty()  # the server has answered
            page.get_by_label("Temperature").fill("0")
            page.get_by_label("Max tokens").fill("10")
            page.get_by_label("Prompt").fill(PROMPT)
            return page

        yield open_page
        assert faults == []


def finished(page):
    expect(page.locator("#figures")).to_be_visible()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def generate(page):
    page.get_by_role("button", name="Generate").click()


def say(page, text):
    page.get_by_label("Chat").check()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def scripted(page):
    """Start a continuation whose events the test will send."""
    replies = ScriptedReplies(page)
    generate(page)
    replies.request()
    return replies


def mark(locator):
    """What the style sheet writes after a reply."""
    return locator.evaluate("reply => getComputedStyle(reply, '::after').content").strip('"')


def figures(page):
    return " ".join(page.inner_text("#figures").split())


def in_view(locator):
    expect(locator).to_be_in_viewport(ratio=0.95)


def copied(page, language):
    page.get_by_label(language, exact=True).check()
    page.get_by_role("button", name="Copy").click()
    return page.evaluate("navigator.clipboard.readText()")


def execute(code, language, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NPGPT_API_KEY"}
    environment |= variables | {"no_proxy": "*", "NO_PROXY": "*", "PYTHONUTF8": "1"}
    program = {"curl": "sh", "Python": sys.executable}[language]
    return subprocess.run([program, "-c", code], env=environment, capture_output=True)


def test_tokens_are_coloured_and_an_alternative_is_a_click_away(visit, server, model):
    page, expected = visit(server), model.generate(PROMPT, logprobs=8, **GREEDY)
    generate(page)
    finished(page)
    assert page.locator("#output").text_content() == PROMPT + expected.text
    tokens = page.locator(".token")
    shown = tokens.evaluate_all(
        "all => all.map(t => [+t.style.getPropertyValue('--p'), getComputedStyle(t).background])"
    )
    assert shown[0][0] == pytest.approx(math.exp(expected.logprobs[0].logprob), abs=1e-4)
    assert sum(math.log(p) for p, _ in shown) == pytest.approx(sum(e.logprob for e in expected.logprobs), abs=1e-3)
    assert min(shown)[1] != max(shown)[1]
    assert re.fullmatch(r"\d+ ms to first token ([\d.]+ tokens/s )?10 tokens, at the limit", figures(page))

    tokens.first.click()
    top = [(model.tokenizer.decode([token]), p) for token, p in expected.logprobs[0].top]
    top = [(text, p) for n, (text, p) in enumerate(top) if n == 0 or "\ufffd" not in text]
    expect(page.locator(".choice span:last-child")).to_have_text([f"{math.exp(p):.1%}" for _, p in top])
    rank = next(n for n, (text, _) in enumerate(top) if n and text.strip().isalpha())
    page.locator(".choice").nth(rank).click()
    branch = PROMPT + top[rank][0]
    expect(page.get_by_label("Prompt")).to_have_value(branch)
    finished(page)
    assert page.locator("#output").text_content() == branch + model.generate(branch, **GREEDY).text


def test_it_works_by_keyboard_on_a_narrow_screen(visit, server):
    page = visit(server, {"width": 320, "height": 640})
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    finished(page)
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".token").nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".choice").first).to_be_focused()
    for key, place in (("ArrowDown", 1), ("End", -1), ("ArrowUp", -2), ("Home", 0)):
        page.keyboard.press(key)
        expect(page.locator(".choice").nth(place)).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.keyboard.press("Enter")
    expect(page.get_by_label("Prompt")).not_to_have_value(PROMPT)
    finished(page)
    expect(page.get_by_role("button", name="Generate")).to_be_focused()

    page.locator(".token").first.focus()
    page.keyboard.press("Control+Enter")
    finished(page)
    expect(page.get_by_role("button", name="Generate")).to_be_focused()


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
    expect(page.locator(".token").nth(1)).to_be_attached()  # after only one, the page would say "token"
    page.keyboard.press("Enter")  # the focus has moved to Stop
    expect(page.locator("#ending")).to_have_text("tokens, stopped")
    roomy_server.wait_until_idle()
    assert roomy_server.metrics()['npgpt_requests_total{route="/v1/completions",status="499"}'] == 1


@pytest.mark.parametrize("ending", ["Escape", "the connection drops", "an error"])
def test_a_message_without_a_reply_comes_back_before_what_was_typed_since(visit, server, ending):
    page = visit(server)
    replies = ScriptedReplies(page)
    say(page, "first")
    replies.request()
    page.keyboard.type("second")
    if ending == "Escape":
        page.keyboard.press("Escape")
    elif ending == "an error":
        replies.send({"error": {"message": "the server is shutting down"}})
    else:
        replies.drop()
    expect(page.get_by_label("Message", exact=True)).to_have_value("first\nsecond")
    expect(page.locator(".turn")).to_have_count(0)


def test_an_alternative_stops_the_reply_and_leaves_an_edited_prompt_alone(visit, server):
    page = visit(server)
    replies, prompt = scripted(page), PROMPT
    for box in (None, "My edit", "My edit"):
        replies.send(*replies.words(3))
        expect(page.locator("#output")).to_have_text(prompt + " word0 word1 word2")
        if box:
            page.get_by_label("Prompt").fill(box)
        page.locator(".token").nth(1).click()
        page.get_by_role("button", name="other0").click()
        prompt += " word0 other0"
        assert replies.request()["prompt"] == prompt
        expect(page.get_by_label("Prompt")).to_have_value(box or prompt)
    replies.send(*replies.words(1), "[DONE]")
    finished(page)
    assert json.dumps(prompt) in page.inner_text("#code")
    generate(page)
    assert replies.request()["prompt"] == "My edit"


def test_a_killed_server_is_explained_and_the_page_follows_the_next_one(visit, start_server, roomy_folder, model):
    with start_server(model=roomy_folder) as first:
        page = visit(first)
        page.get_by_label("Max tokens").fill("")
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"ignore_eos": True}))
        generate(page)
        expect(page.locator(".token").first).to_be_attached()
    expect(page.get_by_role("alert")).to_have_text("The connection to the server was lost, so the reply is cut off.")
    expect(page.locator("#ending")).to_contain_text("cut off")
    page.unroute("**/completions")
    output = page.locator("#output")
    text = output.text_content()

    page.get_by_label("Max tokens").fill("10")
    generate(page)
    expect(page.get_by_role("alert")).to_contain_text("The server could not be reached.")
    assert (output.text_content(), mark(output)) == (text, "cut off")

    with start_server("--port", first.port, "--name", "second"):
        generate(page)
        finished(page)
    assert output.text_content() == PROMPT + model.generate(PROMPT, **GREEDY).text
    expect(page.locator("#model")).to_have_text("second · 192 tokens of context")
    expect(page.locator("#code")).to_contain_text('"model":"second"')
    expect(page.get_by_role("alert")).to_be_hidden()


@at_both_sizes
def test_a_cut_chat_reply_is_marked_and_each_mode_has_its_own_status(visit, server, size):
    page = visit(server, size)
    replies = ScriptedReplies(page)
    say(page, "Hello")
    replies.request()
    replies.send(*replies.words(300))
    expect(page.locator("#count")).to_have_text("300")
    page.get_by_role("button", name="Copy").scroll_into_view_if_needed()
    replies.drop()
    in_view(page.get_by_role("alert"))
    assert mark(page.locator(".turn.assistant")) == "cut off"

    page.get_by_label("Continue", exact=True).check()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#figures")).to_be_hidden()
    page.get_by_label("Chat").check()
    expect(page.get_by_role("alert")).to_contain_text("cut off")
    assert figures(page).endswith("300 tokens, cut off")


def test_text_that_a_stop_held_back_belongs_to_its_own_token(visit, server, model):
    page, expected = visit(server), model.generate(PROMPT, **GREEDY)
    texts = [model.tokenizer.decode([token]) for token in expected.tokens]
    generate(page)
    finished(page)
    unheld = page.locator(".token").all_text_contents()
    held = next(n for n, text in enumerate(unheld) if text in texts and text.isascii() and text.isprintable())
    page.get_by_label("Stop at").fill(unheld[held] + "never")
    generate(page)
    finished(page)
    assert page.locator(".token").all_text_contents() == unheld
    page.locator(".token").nth(held + 1).click()
    page.locator(".chosen").click()
    expect(page.get_by_label("Prompt")).to_have_value(PROMPT + "".join(unheld[: held + 2]))


def test_a_character_of_several_tokens_is_one_piece_with_whole_alternatives(visit, server):
    page = visit(server)
    replies = scripted(page)
    half, quarter = math.log(0.5), math.log(0.25)
    replies.send(
        replies.token(r"bytes:\xf0\x9f\x98", ""),
        replies.token(r"bytes:\x80", "😀"),
        replies.token(r"bytes:\xe4\xb8", "", {"的": math.log(0.2), r"bytes:\xe5": -3}, half),
        replies.token(r"bytes:\xad", "中", {r"bytes:\x80": quarter, "a": -5}, half),
        replies.token("!"),
        "[DONE]",
    )
    finished(page)
    assert page.locator(".token").all_text_contents() == ["😀", "中", "!"]
    assert figures(page).endswith("5 tokens")
    page.locator(".token").nth(1).click()
    expect(page.locator(".choice")).to_have_text(["中25.0%", "的20.0%", "一12.5%"])
    page.get_by_role("button", name="一").click()
    assert replies.request()["prompt"] == PROMPT + "😀一"


@at_both_sizes
def test_new_text_and_a_tokens_alternatives_come_into_view(visit, server, size):
    page = visit(server, size)
    page.get_by_label("Prompt").fill("many words " * 500)
    replies = ScriptedReplies(page)
    page.get_by_label("Seed").press("Control+Enter")  # on a phone, this is far below the text
    replies.request()
    tokens = page.locator(".token")
    for more, count in ((1, 1), (300, 301)):
        replies.send(*replies.words(more))
        in_view(tokens.nth(count - 1))
    page.evaluate("scrollTo(0, 0)")
    tokens.nth(2).click()
    replies.send(*replies.words(50), "[DONE]")
    finished(page)
    for shown in (tokens.nth(2), page.locator(".choice").first, page.locator(".choice").last):
        in_view(shown)
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_a_rate_needs_enough_tokens_and_enough_time(visit, server):
    page = visit(server)
    replies = ScriptedReplies(page)
    for count, milliseconds, rate in ((2, 0.2, ""), (2, 500, ""), (9, 1, ""), (9, 400, "20.0 tokens/s ")):
        generate(page)
        replies.request()
        replies.send(*replies.words(1), after=30)
        expect(page.locator("#figures")).to_be_visible()
        assert figures(page) == "30 ms to first token 1 token"
        replies.send(*replies.words(count - 1), "[DONE]", after=milliseconds)
        finished(page)
        assert figures(page) == f"30 ms to first token {rate}{count} tokens"


def test_a_prompt_that_fills_the_context_gives_no_tokens(visit, server, model):
    page = visit(server)
    prompts = ("~" * length for length in range(1, 400))
    page.get_by_label("Prompt").fill(next(text for text in prompts if len(model.tokenizer.encode(text)) == 192))
    generate(page)
    finished(page)
    assert figures(page) == "0 tokens, at the limit"


def test_a_models_thoughts_are_shown_counted_and_not_sent_back(visit, roomy_server):
    page = visit(roomy_server)
    thinking = {"reasoning_effort": "high", "logit_bias": {"70": 100}}
    page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | thinking))
    say(page, "Hello")
    finished(page)
    messages = [{"role": "user", "content": "Hello"}]
    reply = roomy_server.client.chat.completions.create(model="roomy", messages=messages, **GREEDY, **thinking)
    thoughts = reply.choices[0].message.reasoning
    assert thoughts
    expect(page.locator(".reasoning")).to_have_text(thoughts)
    assert figures(page).endswith("10 tokens, at the limit")
    page.get_by_label("Message", exact=True).fill("More")
    expect(page.locator("#code")).to_contain_text('{"role":"assistant","content":""}')


def test_a_wrong_key_is_named_in_view_whatever_its_characters(visit, keyed_server):
    assert call(keyed_server, None, "/v1/models", method="GET")[0] == 401
    page = visit(keyed_server, PHONE)
    page.get_by_label("Chat").check()
    for typed in ("wrong", "“sesame”", "a\x01b"):
        page.get_by_label("API key").fill(typed)
        with page.expect_response("**/models") as answer:
            page.keyboard.press("Enter")
        assert answer.value.status == 401
        expect(page.get_by_role("alert")).to_contain_text("Wrong key")
        in_view(page.get_by_role("alert"))
        in_view(page.get_by_label("API key"))


def test_with_a_key_the_code_makes_the_same_request_or_asks_for_the_key(visit, keyed_server):
    page = visit(keyed_server)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("192 tokens")
    expect(page.get_by_text("Set NPGPT_API_KEY to it")).to_be_visible()
    page.get_by_label("Temperature").fill("1.5")
    page.get_by_label("Seed").fill("5")
    page.get_by_label("Prompt").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    finished(page)
    text = page.locator("#output").text_content().removeprefix(MARKUP)
    code = {language: copied(page, language) for language in ("curl", "Python")}
    assert json.loads(execute(code["curl"], "curl", NPGPT_API_KEY=KEY).stdout)["choices"][0]["text"] == text
    assert execute(code["Python"], "Python", NPGPT_API_KEY=KEY).stdout.decode() == text + "\n"
    for language, program in code.items():
        assert KEY not in program
        (line,) = execute(program, language).stderr.decode().splitlines()
        assert re.search("NPGPT_API_KEY.* to the API key", line)


def test_without_a_seed_each_run_differs_and_its_code_gives_the_text_on_screen(visit, server):
    page, seeds = visit(server), set()
    page.evaluate("() => { let draws = 0; Math.random = () => ++draws / 100; }")
    generate(page)  # this uses up the seed that the page drew as it loaded
    finished(page)
    page.get_by_label("Temperature").fill("1.5")
    for start in (generate, lambda page: say(page, "Hello"), lambda page: say(page, "More")):
        start(page)
        finished(page)
        code = copied(page, "curl")
        seeds.add(re.search(r'"seed":(\d+)', code)[1])
        (choice,) = json.loads(execute(code, "curl").stdout)["choices"]
        if "text" in choice:
            assert page.locator("#output").text_content() == PROMPT + choice["text"]
        else:
            assert page.locator(".turn").last.text_content() == choice["message"]["content"]
    assert len(seeds) == 3


def test_on_plain_http_copy_works_and_the_settings_start_as_the_librarys(context, server):
    with closing(context.new_page()) as page:
        # The browser takes this name for an insecure site. Its requests are all answered here.
        site, real = "http://playground.test/", server.url.removesuffix("v1")
        page.route(
            "**", lambda route: route.fulfill(response=context.request.get(route.request.url.replace(site, real)))
        )
        page.goto(site)
        assert page.evaluate("navigator.clipboard") is None
        page.get_by_label("Prompt").fill("Oui\u00a0!")
        expect(page.locator("#model")).to_contain_text("tiny")
        code = page.locator("#code").text_content()
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_text("Copied")).to_be_visible()
        page.get_by_label("Prompt").fill("")
        page.keyboard.press("ControlOrMeta+V")
        expect(page.get_by_label("Prompt")).to_have_value(code)
        expect(page.get_by_text("Copied")).to_be_hidden()
    assert '"temperature":0.8,"top_p":0.95,"min_p":0,"repetition_penalty":1}' in code


def test_only_the_pages_own_files_are_served(server):
    with closing(begin(server, None, "/", method="GET")) as connection:
        assert "default-src 'self'" in connection.getresponse().getheader("Content-Security-Policy")
    assert [call(server, None, path, method="GET")[0] for path in ("/__init__.py", "/index.html")] == [404, 404]


def test_the_page_chooses_among_the_models(start_server, visit):
    with start_server("-m", TINY / "gpt2") as server:
        page = visit(server)
        page.get_by_label("Model", exact=True).select_option(str(TINY / "gpt2"))
        page.fill("#prompt", PROMPT)
        page.click("#run")
        expected = call(server, GREEDY | {"model": "gpt2", "prompt": PROMPT})[1]["choices"][0]["text"]
        expect(page.locator("#ending")).to_contain_text("limit")
        assert page.locator("#output").text_content() == PROMPT + expected
        expect(page.locator("#code")).to_contain_text("tiny/gpt2")
