// The Token tab: one token's alternatives, its attention, and the logit lens.

import { callJson, latestOnly } from "./api.js";
import { byId, el, facts, fill, hint, percent, problem } from "./dom.js";
import { rendering } from "./prompt.js";
import { givenLayers } from "./settings.js";
import { revealTab } from "./tabs.js";
import { spelled, tokenSpan } from "./tokens.js";

const LENS_TOP = 3;

const nextInspection = latestOnly();

export function clearInspector() {
  nextInspection();
  fill(byId("token"), hint("Choose a token of an answer to see how the model came to it."));
}

export async function inspectToken(answer, at) {
  const [token, signal] = [answer.tokens[at], nextInspection()];
  const pending = hint("Computing attention and the logit lens…");
  fill(byId("token"), tokenHeading(token), alternatives(token), pending);
  revealTab("token");
  try {
    if (token.id === undefined) throw new Error(answer.uncoloured);
    const { context, step, layers } = await replay(answer, at, signal);
    pending.replaceWith(
      attentionView(context, step.attention, layers),
      lensView(token, step.hidden_states, layers),
    );
  } catch (error) {
    pending.replaceWith(problem(`There is no attention or logit lens. ${error.message}`));
  }
}

/** Runs the step that gave a token once more, from the same ids. */
async function replay({ request, tokens }, at, signal) {
  const layers = givenLayers();
  const context = [...(await rendering(request, signal)).tokens, ...tokens.slice(0, at)];
  const body = {
    model: request.model,
    prompt: context.map(({ id }) => id),
    targets: [tokens[at].id],
    outputs: ["attention", "hidden_states"],
    hidden_states_as: "softmax",
    temperature: 1, // As the alternatives are, so that the two can be compared.
    top: LENS_TOP,
    layers,
  };
  const [step] = (await callJson("v1/inspect", { body, signal })).tokens;
  return { context, step, layers: layers ?? [...step.attention.keys()] };
}

function tokenHeading({ token, id, confidence }) {
  const known = id !== undefined && facts(`id ${id}`, `confidence ${confidence.toFixed(2)}`);
  return el("div.spread", {}, el("h2", {}, spelled(token)), known);
}

const view = (title, aside, ...body) =>
  el("section", { "aria-label": title }, el("div.spread", {}, el("h3", {}, title), aside), body);

function rank({ text, share, chosen, title, before }) {
  const attributes = { "--share": share, title };
  const cells = [before, spelled(text), el("span", {}, percent(share))];
  return el(chosen ? "li.chosen" : "li", attributes, cells);
}

function alternatives(token) {
  const isChosen = ({ bytes }) => String(bytes) === String(token.bytes);
  const listed = token.top_logprobs;
  const rows = (listed.some(isChosen) ? listed : [...listed, token]).map((other) =>
    rank({ text: other.token, share: Math.exp(other.logprob), chosen: isChosen(other) }),
  );
  return view("Alternatives", hint("at temperature 1"), el("ol.ranks.alternatives", {}, rows));
}

/** `attention` is [layer][head][position], and `context` has the token at each position. */
function attentionView(context, attention, layers) {
  const menu = (names) =>
    el("select", { onchange: draw }, new Option("mean", ""), names.map((n, at) => new Option(n, at)));
  const [layer, head] = [menu(layers), menu([...attention[0].keys()])];
  const [text, caption] = [el("div.text.attention", {}), hint("")];
  const picked = (items, { value }) => (value === "" ? items : [items[value]]);

  function draw() {
    const rows = picked(attention, layer).flatMap((heads) => picked(heads, head));
    const weights = context.map((_, at) => rows.reduce((sum, row) => sum + row[at], 0) / rows.length);
    // Heads rest on the first token when they seek nothing, and it would outshine all the others.
    const peak = weights.slice(1).reduce((a, b) => Math.max(a, b), Number.MIN_VALUE);
    const spans = weights.map((weight, at) =>
      tokenSpan(context[at].text, { "--heat": Math.min(1, weight / peak), title: percent(weight) }),
    );
    fill(text, spans);
    fill(caption, `The first token takes ${percent(weights[0])}. Full colour is ${percent(peak)}.`);
  }

  draw();
  const menus = [el("label.hint", {}, "Layer", layer), el("label.hint", {}, "Head", head)];
  return view("Attention", el("div.menus", {}, menus), text, caption);
}

function lensView(token, guessesByLayer, layers) {
  const rows = guessesByLayer.map((guesses, at) =>
    rank({
      before: el("span.layer", {}, String(layers[at])),
      text: guesses[0].text,
      share: guesses[0].value,
      chosen: guesses[0].id === token.id,
      title: guesses.map(({ text, value }) => `${JSON.stringify(text)} ${percent(value)}`).join("\n"),
    }),
  );
  return view("Logit lens", hint("each layer's best guess"), el("ol.ranks.lens", {}, rows));
}
