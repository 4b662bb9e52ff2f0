"""Starts the system's Chromium through Playwright, so that it can reach no host but this one, and scripts replies."""

import json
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


class ScriptedReplies:
    """Stands in for the server on a page's POST requests, so that a test decides what comes, and at what time."""

    _INSTALL = """() => {
      const realFetch = fetch;
      Object.assign(window, { requests: [], now: 1000 });
      performance.now = () => now;
      window.fetch = (url, options) => new Promise((resolve, reject) => {
        if (options.method !== "POST") return resolve(realFetch(url, options));
        const request = { body: JSON.parse(options.body) };
        const response = new Response(new ReadableStream({ start: (controller) => { request.reply = controller; } }));
        request.begin = () => resolve(response);
        request.fail = (error) => { reject(error); request.reply.error(error); };
        options.signal.onabort = () => request.fail(options.signal.reason);
        requests.push(request);
      });
    }"""

    def __init__(self, page):
        self._page, self._taken, self._offset = page, 0, 0
        page.evaluate(self._INSTALL)

    def request(self):
        """Wait for the page's next request, and return its body."""
        self._taken += 1
        self._page.wait_for_function("count => requests.length >= count", arg=self._taken)
        body = self._page.evaluate("requests.at(-1).body")
        self._offset = len(body.get("prompt", ""))
        return body

    def send(self, *events, after=0):
        """Send events in one piece, when `after` more milliseconds have passed on the page's clock."""
        text = ": keep-alive\n\n"  # which may come at any time
        text += "".join(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n" for event in events)
        self._page.evaluate(
            """([text, after]) => {
              now += after;
              requests.at(-1).begin();
              requests.at(-1).reply.enqueue(new TextEncoder().encode(text));
            }""",
            [text, after],
        )

    def token(self, name, text=None, others=None, logprob=-1):
        """An event that suits both routes. `text` is what the token releases, if not its name."""
        text = name if text is None else text
        top = {name: logprob} | (others or {" other": -2})
        logprobs = {"tokens": [name], "token_logprobs": [logprob], "top_logprobs": [top], "text_offset": [self._offset]}
        self._offset += len(text)
        return {"choices": [{"text": text, "delta": {"content": text}, "logprobs": logprobs}]}

    def words(self, count):
        return [self.token(f" word{n}", others={f" other{k}": -2 - k for k in range(8)}) for n in range(count)]

    def drop(self):
        self._page.evaluate("requests.at(-1).fail(new TypeError('network error'))")
