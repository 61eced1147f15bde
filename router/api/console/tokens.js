// Draws tokens: as running text, and as an answer's own tokens, coloured by confidence.

import { el } from "./dom.js";
import { stepped } from "./tabs.js";

// Few tokens fall below this: in a vocabulary of 50,000 it is an even choice among 75.
const LEAST_CONFIDENCE = 0.6;

/** A token in running text, where a line break or a part of a character would be invisible. */
export function tokenSpan(text, attributes) {
  const span = el("span.token", attributes, text);
  span.classList.toggle("breaks", text.startsWith("\n"));
  return span;
}

/** A token on its own, with its white space spelled out. */
export const spelled = (text) =>
  el("code", {}, text.replace(/[ \n\t]/g, (space) => ({ " ": "␣", "\n": "↵", "\t": "⇥" })[space]));

export const confidenceLegend = () =>
  el("span.scale", {}, `confidence ${LEAST_CONFIDENCE}`, el("i", {}), "1");

/** An answer's tokens, which are one stop for Tab. `choose` is given a token's place. */
export class TokenStrip {
  node = el("div.text.strip", { role: "toolbar", "aria-label": "Tokens of the answer" });
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #spans = [];

  constructor(choose) {
    this.node.addEventListener("click", ({ target }) => {
      const at = this.#spans.indexOf(target);
      if (at < 0) return;
      this.#focus(target);
      document.querySelector(".token[aria-current]")?.removeAttribute("aria-current");
      target.setAttribute("aria-current", true);
      choose(at);
    });
    this.node.addEventListener("keydown", (event) => {
      const next = stepped(event, this.#spans, event.target);
      if (next) this.#focus(next);
      if (event.key === "Enter" || event.key === " ") {
        event.preventDefault();
        event.target.click();
      }
    });
  }

  add({ bytes, confidence }) {
    const text = this.#decoder.decode(Uint8Array.from(bytes), { stream: true });
    const span = tokenSpan(text, { role: "button", tabindex: this.#spans.length ? -1 : 0 });
    if (typeof confidence === "number") {
      span.title = `confidence ${confidence.toFixed(2)}`;
      span.style.setProperty("--heat", Math.min(1, (1 - confidence) / (1 - LEAST_CONFIDENCE)));
    }
    this.#spans.push(span);
    this.node.append(span);
    return text;
  }

  #focus(span) {
    this.node.querySelector("[tabindex='0']").tabIndex = -1;
    span.tabIndex = 0;
    span.focus();
  }
}
