// One answer in the conversation, drawn as its chunks arrive.

import { counted, duration, el, facts, hint } from "./dom.js";
import { inspectToken } from "./inspector.js";
import { revealPrompt } from "./prompt.js";
import { listsModel } from "./settings.js";
import { confidenceLegend, TokenStrip } from "./tokens.js";

export class Answer {
  tokens = [];
  calls = [];
  reasoning = "";
  content = "";
  uncoloured; // Why the server would not give confidence, and with it token ids.
  #finish;
  #usage;
  #replicas; // All that it ran on, if it failed over.
  #began = performance.now();
  #firstAfter;
  #strip = new TokenStrip((at) => inspectToken(this, at));
  #thought = el("div.text", {});
  #thinking = el("details.reasoning", { open: "" }, el("summary", {}, "Reasoning"), this.#thought);
  #said = el("div.text.content", {});
  #called = el("div.calls", {});
  #rawCaption = hint("As the model wrote it");
  #notes = el("div", {});

  constructor(request) {
    this.request = request;
    const parts = [this.#thinking, this.#said, this.#called, this.#rawCaption, this.#strip.node];
    this.node = el("article.answer", { "aria-busy": true }, parts, this.#notes);
    this.#arrange();
  }

  take(chunks) {
    for (const { model, choices, usage, replicas } of chunks) {
      this.#firstAfter ??= this.#elapsed();
      [this.#usage, this.#replicas] = [usage, replicas];
      // Another request under a split's name might go to another of its models.
      if (listsModel(model)) this.request.model = model;
      choices.forEach((choice) => this.#takeChoice(choice));
    }
    this.#arrange();
  }

  #takeChoice({ delta, logprobs, finish_reason }) {
    const [reasoning, content] = [delta.reasoning_content ?? delta.reasoning, delta.content];
    if (reasoning) this.#thought.append(reasoning);
    if (content) this.#said.append(content);
    this.reasoning += reasoning ?? "";
    this.content += content ?? "";
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      const call = (this.calls[index] ??= this.#beginCall(id, part.name));
      call.shown.append(part.arguments ?? "");
    }
    for (const token of logprobs?.content ?? []) {
      this.tokens.push({ ...token, text: this.#strip.add(token) });
    }
    this.#finish = finish_reason ?? this.#finish;
  }

  #beginCall(id, name) {
    const shown = el("div.text.code", {});
    const node = el("div.call", {}, el("h3", {}, "Calls ", el("code", {}, name)), shown);
    this.#called.append(node);
    return { id, name, shown, node };
  }

  /** The tokens stand in for a plain answer's text, and follow one that was parsed into parts. */
  #arrange() {
    const parsed = Boolean(this.reasoning || this.calls.length);
    this.#thinking.hidden = !this.reasoning;
    this.#said.hidden = !parsed && this.tokens.length > 0;
    this.#rawCaption.hidden = !parsed || !this.tokens.length;
    this.#strip.node.hidden = !this.tokens.length;
  }

  note(text) {
    this.#notes.append(el("p.note", {}, text));
  }

  /** The history gets what is on show, with the start of a call that the server still held back. */
  stop() {
    if (this.#said.hidden) this.content = this.#strip.node.textContent;
    this.note("You stopped the answer here.");
    if (!this.#rawCaption.hidden) this.note("Only the parts above the raw text are sent back.");
  }

  end(replica) {
    const [usage, first] = [this.#usage, this.#firstAfter];
    this.node.removeAttribute("aria-busy");
    if (this.#finish === "length") this.note("The answer was cut at the token limit.");
    if (this.calls.length && !this.awaitsResults) this.note("Unfinished calls are not sent back.");
    const measures = facts(
      usage && counted(usage.completion_tokens, "token"),
      first && `first in ${duration(first)}`,
      usage && `all in ${duration(this.#elapsed())}`,
      this.#replicas?.join(", then ") ?? replica,
    );
    const coloured = this.tokens.some(({ confidence }) => typeof confidence === "number");
    const button = el("button.link", { onclick: () => revealPrompt(this.request) }, "Prompt");
    this.node.append(el("footer", {}, measures, button, coloured && confidenceLegend()));
  }

  get awaitsResults() {
    return this.#finish === "tool_calls";
  }

  get message() {
    const calls = this.calls.map(({ id, name, shown }) => ({
      id,
      type: "function",
      function: { name, arguments: shown.textContent },
    }));
    return {
      role: "assistant",
      content: this.content,
      reasoning_content: this.reasoning,
      tool_calls: this.awaitsResults ? calls : [],
    };
  }

  #elapsed() {
    return (performance.now() - this.#began) / 1000;
  }
}
