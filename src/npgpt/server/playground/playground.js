// The playground is a client of the server's public routes. Text reaches the page only as text nodes.
"use strict";

const ALTERNATIVES = 8;
const NOT_TEXT = /^(bytes:\\x|token_id:)/; // how the server names a token that is no whole text

const $ = (id) => document.getElementById(id);
const picked = (name) => document.querySelector(`input[name=${name}]:checked`).value;
const chatting = () => picked("mode") === "chat";
const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

const state = {
  model: undefined,
  key: "",
  running: null, // the AbortController of the request under way
  prompt: "", // the text that the tokens follow
  tokens: [], // each with its name, its text, its logprob, its alternatives and its element
  selected: -1,
  messages: [],
};

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function showError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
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

function completionRequest(prompt) {
  return { route: "completions", body: { model: state.model, prompt, max_tokens: -1, ...sampling() } };
}

function chatRequest(messages) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return { route: "chat/completions", body: { model: state.model, messages: [...system, ...messages], ...sampling() } };
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json", ...(state.key && { Authorization: `Bearer ${state.key}` }) };
  const response = await fetch(`v1/${route}`, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(`The request could not be sent: ${error.message}`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    throw new Error(state.key ? "The server refused this API key." : "This server needs its API key.");
  }
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply was finished.");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Streams a request, and gives `onToken` each token's choice. Asking for logprobs makes every token an event.
async function stream({ route, body }, logprobs, onToken) {
  const began = performance.now();
  let first = 0;
  let count = 0;
  let ending = "tokens";
  setRunning(new AbortController());
  showError(null);
  $("figures").hidden = true;
  try {
    const options = { method: "POST", signal: state.running.signal };
    const response = await call(route, { ...options, body: JSON.stringify({ ...body, ...logprobs, stream: true }) });
    for await (const { choices: [choice] } of events(response)) {
      if (!choice.logprobs) continue;
      const now = performance.now();
      first ||= now;
      onToken(choice);
      $("first-token").textContent = `${Math.round(first - began)} ms`;
      $("speed").textContent = now > first ? ((1000 * count) / (now - first)).toFixed(1) : "–";
      $("count").textContent = ++count;
      $("ending").textContent = ending;
      $("figures").hidden = false;
      if (choice.finish_reason === "length") ending = "tokens, at the limit";
    }
  } catch (error) {
    if (error.name === "AbortError") ending = "tokens, stopped";
    else showError(error);
  }
  $("ending").textContent = ending;
  setRunning(null);
  return count;
}

function setRunning(controller) {
  const focused = document.activeElement;
  state.running = controller;
  $("run").disabled = $("clear").disabled = Boolean(controller);
  $("halt").disabled = !controller;
  if (focused === $("run") || focused === $("halt")) $(controller ? "halt" : "run").focus();
}

// Continuing a text

async function continueText(prompt) {
  state.prompt = prompt;
  state.tokens = [];
  $("output").replaceChildren(prompt);
  select(-1);
  await stream(completionRequest(prompt), { logprobs: ALTERNATIVES }, addToken);
}

function addToken({ text, logprobs: { tokens: [name], token_logprobs: [logprob], top_logprobs: [top] } }) {
  if (name === undefined) return; // the prompt left room for no token
  const index = state.tokens.length;
  const span = element("span", "token");
  span.textContent = text;
  span.classList.toggle("newline", text.startsWith("\n"));
  span.style.setProperty("--p", Math.exp(logprob));
  span.title = percent(logprob);
  span.role = "button";
  span.tabIndex = index ? -1 : 0;
  span.onfocus = () => select(index);
  state.tokens.push({ name, text, top, span });
  if (text.startsWith(" ")) $("output").append(document.createElement("wbr")); // a line breaks before a token, not in it
  $("output").append(span);
}

function select(index) {
  state.selected = index;
  state.tokens.forEach(({ span }, place) => {
    span.tabIndex = place === Math.max(index, 0) ? 0 : -1;
    span.ariaCurrent = place === index ? "true" : null;
  });
  const token = state.tokens[index];
  $("alternatives-hint").textContent = token ? "Choose one to go on from it." : "Click a token to see what else was likely.";
  const ranked = Object.entries(token?.top ?? {}).sort((a, b) => b[1] - a[1]);
  $("choices").replaceChildren(...ranked.map(([name, logprob]) => alternative(index, name, logprob)));
}

function alternative(index, name, logprob) {
  const visible = name.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  const button = element("button", "choice", element("span", "", visible), element("span", "", percent(logprob)));
  button.classList.toggle("chosen", name === state.tokens[index].name);
  button.style.setProperty("--p", Math.exp(logprob));
  button.disabled = NOT_TEXT.test(name);
  button.onclick = () => {
    if (state.running) return;
    const before = state.tokens.slice(0, index).map((token) => token.text);
    $("prompt").value = [state.prompt, ...before, name].join("");
    $("run").focus();
    run();
  };
  return button;
}

function moveSelection(event) {
  const places = { ArrowLeft: state.selected - 1, ArrowRight: state.selected + 1, Home: 0, End: state.tokens.length - 1 };
  const target = event.key === "Enter" ? $("choices").querySelector(":enabled") : state.tokens[places[event.key]]?.span;
  if (!target || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  target.focus();
}

// Chat

async function sendMessage() {
  const content = $("message").value;
  if (!content.trim()) return;
  const messages = [...state.messages, { role: "user", content }];
  const reasoning = element("div", "reasoning");
  const text = element("div", "");
  const turns = [element("div", "turn user", content), element("div", "turn assistant", reasoning, text)];
  const transcript = $("transcript");
  transcript.append(...turns);
  transcript.scrollTop = transcript.scrollHeight;
  $("message").value = "";
  const count = await stream(chatRequest(messages), { logprobs: true }, ({ delta }) => {
    const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    reasoning.append(delta.reasoning ?? "");
    text.append(delta.content ?? "");
    if (following) transcript.scrollTop = transcript.scrollHeight;
  });
  if (count) {
    state.messages = [...messages, { role: "assistant", content: text.textContent }];
  } else { // nothing came, so the message goes back to be sent again
    turns.forEach((turn) => turn.remove());
    $("message").value ||= content;
  }
}

// The request as code

function currentRequest() {
  if (!chatting()) return completionRequest($("prompt").value);
  const content = $("message").value;
  const asked = content || !state.messages.length ? [...state.messages, { role: "user", content }] : state.messages.slice(0, -1);
  return chatRequest(asked);
}

function asCurl({ route, body }, base) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [`curl ${quote(`${base}/${route}`)} -H 'Content-Type: application/json'`];
  if (state.key) lines.push('-H "Authorization: Bearer $NPGPT_API_KEY"');
  return [...lines, `-d ${quote(JSON.stringify(body))}`].join(" \\\n  ");
}

// A body holds only strings and numbers, in lists and objects, so its JSON is Python too.
function asPython({ route, body: { top_k, min_p, repetition_penalty, ...standard } }, base) {
  const keywords = Object.entries({ ...standard, extra_body: { top_k, min_p, repetition_penalty } });
  return [
    ...(state.key ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(base)}, api_key=${state.key ? 'os.environ["NPGPT_API_KEY"]' : '"none"'})`,
    `reply = client.${route.replace("/", ".")}.create(`,
    ...keywords.map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    `print(reply.choices[0].${route === "completions" ? "text" : "message.content"})`,
  ].join("\n");
}

async function copyCode() {
  getSelection().selectAllChildren($("code")); // a page on plain HTTP has no clipboard, except at localhost
  await navigator.clipboard?.writeText($("code").textContent);
}

// The page

function refresh() {
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== picked("mode");
  for (const shown of document.querySelectorAll(".value")) shown.textContent = Number(shown.nextElementSibling.value).toFixed(2);
  $("run").textContent = chatting() ? "Send" : "Generate";
  const write = picked("language") === "curl" ? asCurl : asPython;
  $("code").textContent = write(currentRequest(), new URL("v1", location.href).href);
}

async function run() {
  if (state.running || !$("settings").reportValidity()) return;
  refresh();
  await (chatting() ? sendMessage() : continueText($("prompt").value));
  refresh();
}

function clear() {
  if (chatting()) state.messages = [];
  else state.tokens = [];
  $(chatting() ? "transcript" : "output").replaceChildren();
  $("figures").hidden = true;
  showError(null);
  select(-1);
  refresh();
}

async function connect() {
  try {
    const { data: [model] } = await (await call("models")).json();
    state.model = model.id;
    $("model").textContent = `${model.id} · ${model.context_length.toLocaleString("en")} tokens of context`;
    if (!$("key-form").hidden) $(chatting() ? "message" : "prompt").focus();
    $("key-form").hidden = true;
    showError(null);
  } catch (error) {
    showError(error);
  }
  refresh();
}

$("run").onclick = run;
$("halt").onclick = () => state.running?.abort();
$("clear").onclick = clear;
$("copy").onclick = copyCode;
$("output").onkeydown = moveSelection;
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
