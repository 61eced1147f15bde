// The Prompt tab: what a request becomes once the model's template has been applied.

import { callJson, latestOnly } from "./api.js";
import { byId, counted, el, facts, fill, hint, problem } from "./dom.js";
import { revealTab } from "./tabs.js";
import { tokenSpan } from "./tokens.js";

const nextRendering = latestOnly();

export const rendering = (request, signal) => callJson("v1/render", { body: request, signal });

/** `describe` gives a caption and a request, or nothing. It may throw, as bad settings do. */
export async function showPrompt(describe) {
  const [panel, signal] = [byId("prompt"), nextRendering()];
  try {
    const { caption, request } = describe() ?? {};
    if (!request) return fill(panel, hint("Type a message to see the prompt that it becomes."));
    const { tokens } = await rendering(request, signal);
    const spans = tokens.map(({ id, text, special }) => {
      const span = tokenSpan(text, { title: `id ${id}` });
      span.classList.toggle("special", special);
      return span;
    });
    fill(panel, facts(caption, counted(tokens.length, "token")), el("div.text.prompt", {}, spans));
  } catch (error) {
    if (!signal.aborted) fill(panel, problem(error.message));
  }
}

export function revealPrompt(request) {
  revealTab("prompt");
  showPrompt(() => ({ caption: "Of the chosen answer", request }));
}
