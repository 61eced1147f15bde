// The conversation: sends turns, asks for the results of tool calls, and keeps the history.

import { Answer } from "./answer.js";
import { call, eventsOf } from "./api.js";
import { byId, el, fill, problem } from "./dom.js";
import { clearInspector } from "./inspector.js";
import { showPrompt } from "./prompt.js";
import { chatRequest, settings } from "./settings.js";

const ALTERNATIVES = 8;
const PREVIEW_AFTER_MS = 250;

const transcript = byId("transcript");
export const draft = byId("draft");

// `failed` is what is on show of a turn that did not join the history.
const newChat = () => ({ history: [], failed: [], sent: null, running: null, awaitsResults: false });
let chat = newChat();

function showControls() {
  byId("send").hidden = Boolean(chat.running);
  byId("stop").hidden = !chat.running;
  if (!chat.running && document.activeElement === byId("stop")) draft.focus();
}

/** Gets an answer to `added`. If that fails, the history stays as it was and `undo` is called. */
async function ask(added, shown, undo) {
  const own = chat;
  try {
    own.sent = chatRequest([...own.history, ...added]);
  } catch (error) {
    fill(byId("composer-problem"), error.message);
    return undo();
  }
  const answer = new Answer(own.sent);
  fill(byId("composer-problem"));
  own.failed.splice(0).forEach((node) => node.remove());
  transcript.append(...shown, answer.node);
  transcript.scrollTop = transcript.scrollHeight;
  own.running = new AbortController();
  showControls();
  previewPrompt();
  try {
    await receive(answer, own.running.signal);
    own.history.push(...added, answer.message);
    own.awaitsResults = answer.awaitsResults;
    if (own !== chat) return;
    fill(byId("announcer"), answer.content);
    if (answer.awaitsResults) askForResults(answer.calls);
  } catch (error) {
    following(() => answer.node.append(problem(error.message)));
    own.failed = [...shown, answer.node];
    undo();
  } finally {
    own.running = null;
    showControls();
  }
}

async function receive(answer, signal) {
  let reply;
  try {
    reply = await openStream(answer, signal);
    for await (const chunks of eventsOf(reply)) following(() => answer.take(chunks));
  } catch (error) {
    if (!signal.aborted) throw error;
    answer.stop();
  } finally {
    following(() => answer.end(reply?.headers.get("x-tokenyard-replica")));
  }
}

async function openStream(answer, signal) {
  const plain = { ...answer.request, stream: true, stream_options: { include_usage: true } };
  const open = (more) => call("v1/chat/completions", { body: { ...plain, ...more }, signal });
  if (!settings.confidence.checked) return open({});
  const alternatives = { logprobs: true, top_logprobs: ALTERNATIVES };
  // With a control token left out, a later step would be replayed from the wrong ids.
  return open({ ...alternatives, confidence: true, skip_special_tokens: false }).catch((error) => {
    if (error.param !== "confidence") throw error;
    answer.uncoloured = error.message;
    answer.note(`The tokens are not coloured. ${error.message}`);
    return open(alternatives);
  });
}

/** Keeps the end of the conversation in view, unless the reader has scrolled back. */
function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

function askForResults(calls) {
  const inputs = calls.map(() => el("textarea.code", { rows: 2, spellcheck: false }));
  const button = el("button.primary", {}, "Send results");
  const lock = (locked) => {
    button.hidden = locked;
    for (const input of inputs) input.readOnly = locked;
  };
  const onsubmit = (event) => {
    event.preventDefault();
    lock(true);
    draft.focus();
    const result = ({ id }, at) => ({ role: "tool", tool_call_id: id, content: inputs[at].value });
    ask(calls.map(result), [], () => lock(false));
  };
  const fields = calls.map(({ name }, at) => el("label", {}, `Result of ${name}`, inputs[at]));
  following(() => transcript.append(el("form.results", { onsubmit }, fields, button)));
  if (document.activeElement === draft && !draft.value) inputs[0].focus();
}

function sendDraft(event) {
  event.preventDefault();
  const content = draft.value;
  if (chat.running || !content.trim()) return;
  if (chat.awaitsResults) {
    return fill(byId("composer-problem"), "Send the results of the calls, or start a new chat.");
  }
  draft.value = "";
  draft.focus();
  const restore = () => (draft.value = [content, draft.value].filter(Boolean).join("\n"));
  ask([{ role: "user", content }], [el("div.text.question", {}, content)], restore);
}

function previewPrompt() {
  if (byId("prompt").hidden) return;
  showPrompt(() => {
    if (!draft.value.trim()) return { caption: "Last sent", request: chat.sent };
    const messages = [...chat.history, { role: "user", content: draft.value }];
    return { caption: "Next to be sent", request: chatRequest(messages) };
  });
}

export function startChat() {
  chat.running?.abort();
  chat = newChat();
  fill(transcript);
  fill(byId("composer-problem"));
  clearInspector();
  showControls();
  previewPrompt();
}

let previewTimer;
draft.addEventListener("input", () => {
  clearTimeout(previewTimer);
  previewTimer = setTimeout(previewPrompt, PREVIEW_AFTER_MS);
});
draft.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) sendDraft(event);
  if (event.key === "Escape") chat.running?.abort();
});
byId("composer").addEventListener("submit", sendDraft);
// Stop takes the place of Send, so the second click of a double click lands on it.
byId("stop").addEventListener("click", ({ detail }) => detail < 2 && chat.running?.abort());
byId("new-chat").addEventListener("click", startChat);
byId("model").addEventListener("change", previewPrompt);
byId("prompt").addEventListener("open", previewPrompt);
