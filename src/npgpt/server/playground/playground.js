// The playground is a client of the server's public routes. Text reaches the page only as text nodes.
"use strict";

const ALTERNATIVES = 8;
const RATE_NEEDS = { tokens: 5, milliseconds: 100 }; // tokens arrive in bursts, so less than this measures no speed

const $ = (id) => document.getElementById(id);
const picked = (name) => document.querySelector(`input[name=${name}]:checked`).value;
const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;
const randomSeed = () => Math.floor(Math.random() * 1e9);

// A mode also holds its last run's `figures` and `error`, and the `request` and `inputs` that made its text.
const modes = {
  continue: { box: $("prompt"), view: $("output"), verb: "Generate", start: generate, nextRequest: completionRequest },
  chat: { box: $("message"), view: $("transcript"), verb: "Send", start: sendMessage, nextRequest: chatRequest },
};
const currentMode = () => modes[picked("mode")];

const state = {
  models: [], // those that generate text
  model: undefined,
  key: "",
  connectError: null,
  seed: randomSeed(), // of the next request, unless one is typed: with it, the copied request gives the same text
  running: null, // the AbortController of the request under way
  finished: null, // a promise of that request's end
  prompt: "", // the text that the continuation follows
  promptInBox: "", // the prompt box at that time; anything else there is an edit
  characters: [], // the continuation, by code point
  pieces: [], // each is a token, or the few that make whole characters: { tokens, start, span }
  selected: -1,
  messages: [],
};

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Makes a change to a scrolling view, and keeps its end in sight unless the reader has scrolled away.
function following(view, change) {
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Requests

function sampling() {
  const settings = {};
  for (const input of $("settings").querySelectorAll("input")) {
    if (input.value === "") continue;
    settings[input.name] = input.name === "stop" ? input.value.replaceAll("\\n", "\n") : Number(input.value);
  }
  return settings;
}

function completionRequest(prompt = $("prompt").value) {
  return { route: "completions", body: { prompt, max_tokens: -1, seed: state.seed, ...sampling() } };
}

function chatRequest() {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const messages = [...system, ...state.messages, { role: "user", content: $("message").value }];
  return { route: "chat/completions", body: { messages, seed: state.seed, ...sampling() } };
}

async function call(route, options = {}) {
  // A header holds bytes, and no control characters.
  const key = String.fromCharCode(...new TextEncoder().encode(state.key.replace(/\p{Cc}/gu, "\ufffd")));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${route}`, { ...options, headers }).catch(() => {
    throw new Error("The server could not be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    throw new Error(key ? "Wrong key: the server refused it." : "This server needs its API key.");
  }
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

function chooseModel() {
  const { id, context_length } = state.models[$("models").selectedIndex];
  state.model = id;
  $("model").textContent = `${$("models").hidden ? `${id} · ` : ""}${context_length.toLocaleString("en")} tokens of context`;
}

async function findModel(signal) {
  const { data } = await (await call("models", { signal })).json();
  state.models = data.filter(({ capabilities }) => capabilities.includes("completion"));
  if (!state.models.length) throw new Error("This server has no model that generates text.");
  $("models").replaceChildren(...state.models.map(({ id }) => new Option(id, id, false, id === state.model)));
  $("models").hidden = state.models.length < 2;
  state.connectError = null;
  chooseModel();
  if ($("key-form").contains(document.activeElement)) currentMode().box.focus();
  $("key-form").hidden = true;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server was lost, so the reply is cut off.");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      if (block.startsWith(":")) continue; // a keep-alive
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Streams a request, and gives each choice to `onChoice`. `onStart` runs before the first, so not if the request fails.
// Resolves to the run's figures.
async function stream(mode, request, { logprobs, onStart, onChoice }) {
  const { signal } = setRunning(new AbortController());
  const inputs = inputsOf(mode);
  const figures = { count: 0, ending: "" };
  Object.assign(mode, { figures: null, error: null });
  state.connectError = null;
  state.seed = randomSeed();
  showStatus();
  mode.view.scrollIntoView({ block: "nearest" });
  try {
    await findModel(signal); // the server may have been restarted with another
    const streaming = { stream: true, stream_options: { include_usage: true } };
    const body = JSON.stringify({ model: state.model, ...request.body, logprobs, ...streaming });
    figures.began = performance.now();
    for await (const event of events(await call(request.route, { method: "POST", body, signal }))) {
      if (!mode.figures) {
        Object.assign(mode, { figures, request, inputs });
        onStart?.();
        refresh();
      }
      event.choices.forEach(onChoice);
      measure(figures, event);
      showStatus();
    }
  } catch (error) {
    figures.ending = signal.aborted ? "stopped" : "cut off";
    if (!signal.aborted) mode.error = error;
  }
  setRunning(null);
  return figures;
}

// Asking for logprobs makes each token an event. Those of a model's thoughts have none, so `usage` has the last word.
function measure(figures, { choices: [choice], usage }) {
  const listed = choice?.logprobs?.tokens ?? choice?.logprobs?.content;
  const tokens = listed?.length || (choice?.delta?.reasoning || choice?.delta?.content ? 1 : 0);
  if (tokens) {
    figures.last = performance.now();
    figures.first ??= figures.last;
  }
  figures.count = usage?.completion_tokens ?? figures.count + tokens;
  if (choice?.finish_reason === "length") figures.ending = "at the limit";
}

function setRunning(controller) {
  const focused = document.activeElement;
  state.running = controller;
  $("run").disabled = $("clear").disabled = Boolean(controller);
  $("halt").disabled = !controller;
  if (focused.disabled) focusControls();
  return controller;
}

function focusControls() {
  $(state.running ? "halt" : "run").focus({ preventScroll: true });
}

// Continuing a text

function generate() {
  state.promptInBox = $("prompt").value;
  return continueText(state.promptInBox);
}

async function continueText(prompt) {
  const output = $("output");
  let origin; // the first token's offset
  output.dataset.state = "waiting";
  const { ending } = await stream(modes.continue, completionRequest(prompt), {
    logprobs: ALTERNATIVES,
    onStart() {
      resetOutput(prompt);
      output.dataset.state = "streaming";
    },
    onChoice({ text, logprobs }) {
      const change = () => {
        logprobs?.tokens.forEach((name, n) => {
          const offset = logprobs.text_offset?.[n] ?? state.characters.length;
          origin ??= offset;
          const token = { name, logprob: logprobs.token_logprobs[n], top: logprobs.top_logprobs[n] };
          addToken(token, offset - origin);
        });
        addText(text);
      };
      if (state.selected < 0) following(output, change);
      else change(); // the selected token stays where it is
    },
  });
  following(output, () => {
    if (output.dataset.state === "streaming") output.dataset.ending = ending;
    delete output.dataset.state;
  });
}

function resetOutput(prompt) {
  if ($("result").contains(document.activeElement)) focusControls();
  Object.assign(state, { prompt, characters: [], pieces: [] });
  delete $("output").dataset.ending;
  $("output").replaceChildren(prompt);
  $("output").scrollTop = $("output").scrollHeight;
  select(-1);
}

// The server names a token by its text, by its bytes if they are no text, or by its id if it has none.
function tokenBytes({ name }) {
  if (/^bytes:(\\x..)+$/.test(name)) return name.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
  return /^token_id:\d+$/.test(name) ? [] : [...new TextEncoder().encode(name)];
}

function decode(tokens, options) {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(new Uint8Array(tokens.flatMap(tokenBytes)), options);
}

const endsInCharacter = (tokens) => decode(tokens) !== decode(tokens, { stream: true });
const jointLogprob = (tokens) => tokens.reduce((sum, token) => sum + token.logprob, 0);

function addToken(token, start) {
  if (!state.pieces.length || !endsInCharacter(state.pieces.at(-1).tokens)) addPiece(start, token.name.startsWith(" "));
  const { tokens, span } = state.pieces.at(-1);
  tokens.push(token);
  span.style.setProperty("--p", Math.exp(jointLogprob(tokens)));
  span.title = percent(jointLogprob(tokens));
}

function addPiece(start, beginsWord) {
  const index = state.pieces.length;
  const span = element("span", "token");
  span.role = "button";
  span.tabIndex = index ? -1 : 0;
  span.onfocus = span.onclick = () => {
    select(index);
    $("alternatives").scrollIntoView({ block: "nearest" });
  };
  state.pieces.push({ tokens: [], start, span });
  if (beginsWord) $("output").append(document.createElement("wbr")); // a line breaks before a token, not in it
  $("output").append(span);
}

// An event's text may be that of earlier tokens: the server holds back part of a character, or of a stop text.
function addText(text) {
  const { characters, pieces } = state;
  const first = Math.max(0, pieces.findLastIndex(({ start }) => start <= characters.length));
  characters.push(...text);
  pieces.slice(first).forEach(({ start, span }, n) => {
    span.textContent = characters.slice(start, pieces[first + n + 1]?.start).join("");
    span.classList.toggle("newline", span.textContent.startsWith("\n"));
  });
}

function select(index) {
  state.selected = index;
  state.pieces.forEach(({ span }, place) => {
    span.tabIndex = place === Math.max(index, 0) ? 0 : -1;
    span.ariaCurrent = place === index ? "true" : null;
  });
  const piece = state.pieces[index];
  $("alternatives-hint").textContent = piece ? "Choose one to go on from it." : "Click a token to see what else was likely.";
  $("choices").replaceChildren(...(piece ? alternatives(piece.tokens) : []).map((other) => choiceButton(index, other)));
}

// Lists the likeliest whole texts that differ from a piece at one of its tokens, and the piece itself.
function alternatives(tokens) {
  const describe = (path) => ({ text: decode(path), logprob: jointLogprob(path), chosen: path === tokens });
  const others = tokens.flatMap((token, n) =>
    Object.entries(token.top)
      .filter(([name]) => name !== token.name)
      .map(([name, logprob]) => describe([...tokens.slice(0, n), { name, logprob }])),
  );
  const likelierFirst = (a, b) => b.logprob - a.logprob;
  const whole = others.filter(({ text }) => text && !text.includes("\ufffd")).sort(likelierFirst);
  return [describe(tokens), ...whole.slice(0, ALTERNATIVES)].sort(likelierFirst);
}

function choiceButton(index, { text, logprob, chosen }) {
  const visible = text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  const button = element("button", "choice", element("span", "", visible), element("span", "", percent(logprob)));
  button.classList.toggle("chosen", chosen);
  button.style.setProperty("--p", Math.exp(logprob));
  button.onclick = () => branch(index, text);
  return button;
}

async function branch(index, text) {
  const before = decode(state.pieces.slice(0, index).flatMap((piece) => piece.tokens));
  // Count from the end: a tokenizer may drop the space that begins a text.
  const prompt = state.prompt + [...before].slice(-state.pieces[index].start).join("") + text;
  state.running?.abort();
  await state.finished;
  run(() => {
    if ($("prompt").value === state.promptInBox) { // an edit is never overwritten
      $("prompt").value = prompt;
      $("prompt").scrollTop = $("prompt").scrollHeight;
      state.promptInBox = $("prompt").value;
    }
    return continueText(prompt);
  });
}

// Moves the focus among `items` by the arrow keys, Home and End. Enter moves it to `inside`, if that is given.
function moveFocus(event, items, inside) {
  const at = items.indexOf(event.target);
  const places = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: items.length - 1 };
  const target = event.key === "Enter" ? inside : items[places[event.key]];
  if (!target || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  target.focus();
}

// Chat

async function sendMessage() {
  const content = $("message").value;
  if (!content.trim()) return;
  const request = chatRequest();
  const reasoning = element("div", "reasoning");
  const text = element("div", "");
  const question = element("div", "turn user", content);
  const reply = element("div", "turn assistant", reasoning, text);
  const transcript = $("transcript");
  transcript.append(question, reply);
  transcript.scrollTop = transcript.scrollHeight;
  $("message").value = "";
  const { count, ending } = await stream(modes.chat, request, {
    logprobs: true,
    onChoice: ({ delta }) => following(transcript, () => {
      reasoning.append(delta.reasoning ?? "");
      text.append(delta.content ?? "");
    }),
  });
  if (count) {
    following(transcript, () => (reply.dataset.ending = ending));
    state.messages.push({ role: "user", content }, { role: "assistant", content: text.textContent });
  } else { // nothing came, so the message goes back to be sent again, before whatever was typed since
    question.remove();
    reply.remove();
    $("message").value = [content, $("message").value].filter(Boolean).join("\n");
  }
}

// The request as code

const inputsOf = (mode) => JSON.stringify([mode.box.value, sampling(), mode === modes.chat && $("system").value]);

// The request that made the text on screen or, once an input differs, the one that would be sent next.
function shownRequest(mode) {
  const { route, body } = mode.inputs === inputsOf(mode) ? mode.request : mode.nextRequest();
  return { route, body: { model: state.model, ...body } };
}

function asCurl({ route, body }, base) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [`curl ${quote(`${base}/${route}`)} -H 'Content-Type: application/json'`];
  if (state.key) lines.push('-H "Authorization: Bearer ${NPGPT_API_KEY:?set it to the API key}"');
  return [...lines, `-d ${quote(JSON.stringify(body))}`].join(" \\\n  ");
}

// A body holds only strings and numbers, in lists and objects, so its JSON is Python too.
function asPython({ route, body: { top_k, min_p, repetition_penalty, ...standard } }, base) {
  const keywords = Object.entries({ ...standard, extra_body: { top_k, min_p, repetition_penalty } });
  return [
    ...(state.key ? ["import os", "import sys"] : []),
    "from openai import OpenAI",
    "",
    ...(state.key ? ['key = os.environ.get("NPGPT_API_KEY") or sys.exit("Set NPGPT_API_KEY to the API key.")'] : []),
    `client = OpenAI(base_url=${JSON.stringify(base)}, api_key=${state.key ? "key" : '"none"'})`,
    `reply = client.${route.replace("/", ".")}.create(`,
    ...keywords.map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    `print(reply.choices[0].${route === "completions" ? "text" : "message.content"})`,
  ].join("\n");
}

function copyCode() {
  getSelection().selectAllChildren($("code"));
  document.oncopy = (event) => { // the selection's own text would turn no-break spaces into plain ones
    event.clipboardData.setData("text/plain", $("code").textContent);
    event.preventDefault();
  };
  const copied = document.execCommand("copy"); // a page on plain HTTP has no navigator.clipboard, except at localhost
  document.oncopy = null;
  $("copied").textContent = copied ? "Copied" : "Selected: copy it with Ctrl+C";
  if (copied) getSelection().removeAllRanges();
}

// The page

function showStatus() {
  const { figures, error } = currentMode();
  const message = (state.connectError ?? error)?.message ?? "";
  if ($("error").textContent !== message) $("error").textContent = message; // a screen reader speaks at each change
  $("error").hidden = !message;
  $("figures").hidden = !figures;
  if (!figures) return;
  const { began, first, last, count, ending } = figures;
  const hasRate = count >= RATE_NEEDS.tokens && last - first >= RATE_NEEDS.milliseconds;
  $("first-token").textContent = first ? `${Math.round(first - began)} ms` : "";
  $("speed").textContent = hasRate ? ((1000 * (count - 1)) / (last - first)).toFixed(1) : "";
  $("count").textContent = count;
  $("ending").textContent = (count === 1 ? "token" : "tokens") + (ending && `, ${ending}`);
}

function refresh() {
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== picked("mode");
  for (const shown of document.querySelectorAll(".value")) shown.textContent = Number(shown.nextElementSibling.value).toFixed(2);
  $("run").textContent = currentMode().verb;
  const write = picked("language") === "curl" ? asCurl : asPython;
  $("code").textContent = write(shownRequest(currentMode()), new URL("v1", location.href).href);
  $("key-hint").hidden = !state.key;
  $("copied").textContent = "";
  showStatus();
}

function run(start = currentMode().start) {
  if (!state.running && $("settings").reportValidity()) state.finished = start().then(refresh);
}

function clear() {
  const mode = currentMode();
  if (mode === modes.chat) state.messages = [];
  else resetOutput("");
  mode.view.replaceChildren();
  Object.assign(mode, { figures: null, error: null, inputs: null });
  refresh();
}

async function connect() {
  for (const mode of Object.values(modes)) mode.error = null;
  await findModel().catch((error) => (state.connectError = error));
  refresh();
}

$("run").onclick = () => run();
$("halt").onclick = () => state.running?.abort();
$("models").oninput = chooseModel;
$("clear").onclick = clear;
$("copy").onclick = copyCode;
$("output").onkeydown = (event) => moveFocus(event, state.pieces.map((piece) => piece.span), $("choices").firstChild);
$("choices").onkeydown = (event) => moveFocus(event, [...$("choices").children]);
$("settings").onsubmit = (event) => event.preventDefault();
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  state.key = $("key").value.trim();
  connect();
};
document.addEventListener("input", refresh);
document.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") state.running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || (event.target === $("message") && !event.shiftKey))) {
    event.preventDefault();
    run();
  }
});
select(-1);
connect();
