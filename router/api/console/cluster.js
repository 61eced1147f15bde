// Shows /status: each model with its pools, and each pool with its replicas.

import { byId, el, facts, fill, hint, percent } from "./dom.js";

const TIERS = { engine: "in the engine", memory: "in memory", disk: "on disk" };
const COUNT = new Intl.NumberFormat("en");

let shownStatus;

export function showCluster({ problems, models, splits, replicas, routers }) {
  const cards = [
    problems.map((text) => el("p.problem", {}, text)),
    models.map((model) => modelCard(model, replicas)),
    Object.entries(splits).map(([name, weights]) => splitCard(name, weights)),
    routers.length > 0 && el("article.card", {}, el("h2", {}, "Routers"), processList(routers)),
  ];
  // Drawing again would drop the text that someone has selected to copy.
  const drawn = el("div", {}, cards);
  if (drawn.isEqualNode(shownStatus ?? null)) return;
  shownStatus = drawn;
  fill(byId("cluster"), drawn);
}

const stateBadge = (state) => el("span.state", { "data-state": state }, state);

const poolState = ({ state, ready, target }) =>
  state === "ready" && ready < target ? "degraded" : state;

function modelState({ state, pools }) {
  const ailing = pools.some((pool) => ["degraded", "failed"].includes(poolState(pool)));
  return state === "ready" && ailing ? "degraded" : state;
}

function modelCard(model, replicas) {
  const { name, source, aliases, adapters, format, dialect } = model;
  const own = replicas.filter((replica) => replica.model === name);
  return el(
    "article.card",
    { "aria-label": name },
    el("div.spread", {}, el("h2", {}, name), stateBadge(modelState(model))),
    hint(source),
    facts(
      aliases.length > 0 && `also ${aliases.join(", ")}`,
      adapters.length > 0 && `adapters ${adapters.join(", ")}`,
      format && `format ${format}`,
      dialect && `tools ${dialect}`,
    ),
    model.pools.map((pool) => poolBlock(pool, own.filter((replica) => replica.pool === pool.name))),
  );
}

function poolBlock(pool, replicas) {
  return el(
    "div.pool",
    {},
    el("div.spread", {}, el("h3", {}, pool.name), stateBadge(poolState(pool))),
    facts(
      pool.name !== pool.engine && pool.engine,
      pool.role === "prefill" && "prefill only",
      `${pool.ready} of ${pool.target ?? pool.ready} ready`,
      pool.min < pool.max && `scales ${pool.min} to ${pool.max}`,
      pool.context_length && `context ${pool.context_length}`,
      pool.updating && "updating",
    ),
    pool.cached_tokens && cachedTokens(pool.cached_tokens),
    pool.error && el("p.problem", {}, pool.error),
    pool.last_loss && el("p.note", {}, `Lost ${pool.last_loss}.`),
    pool.note && hint(pool.note),
    pool.last_scaling && hint(pool.last_scaling),
    processList(replicas),
  );
}

function cachedTokens(tokens) {
  const held = Object.entries(TIERS).filter(([tier]) => tokens[tier]);
  const counts = held.map(([tier, place]) => `${COUNT.format(tokens[tier])} ${place}`);
  return hint(`Cached tokens: ${counts.join(" · ") || "none"}`);
}

function processList(processes) {
  const rows = processes.map(({ id, state, node, pid }) =>
    el(
      "li",
      {},
      el("div.spread", {}, el("code", {}, id), stateBadge(state)),
      facts(node && `node ${node.slice(0, 8)}`, pid && `pid ${pid}`),
    ),
  );
  return el("ul.processes", {}, rows);
}

function splitCard(name, weights) {
  const total = Object.values(weights).reduce((sum, weight) => sum + weight);
  const shares = Object.entries(weights).map(([to, weight]) => `${percent(weight / total)} ${to}`);
  return el("article.card", { "aria-label": name }, el("h2", {}, name), facts(...shares));
}
