// The open requests of all routers, each with a way to stop it. Asked for only while in view.

import { callJson } from "./api.js";
import { byId, counted, duration, el, fill } from "./dom.js";

const POLL_MS = 2000;
const POLL_TIMEOUT_MS = 15000;
const MOST_ROWS = 200;
const COLUMNS = {
  Tenant: (request) => request.tenant,
  Key: (request) => request.key,
  User: (request) => request.user,
  Client: (request) => request.client,
  Model: (request) => request.model,
  State: (request) => request.state,
  Age: (request) => duration(request.age_s),
  Prompt: (request) => request.prompt_tokens,
  Generated: (request) => request.generated_tokens,
};

const dialog = byId("requests");
const rows = new Map(); // By id. A row is kept, so that its button keeps the focus.
let timer;

async function poll() {
  clearTimeout(timer);
  if (!dialog.open || document.hidden) return;
  try {
    show(await callJson("requests", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }));
    byId("request-rows").classList.remove("stale");
  } catch (error) {
    byId("request-rows").classList.add("stale");
    fill(byId("request-count"), error.message);
  }
  clearTimeout(timer); // Another poll may have ended meanwhile.
  timer = setTimeout(poll, POLL_MS);
}

function show({ requests, total, complete }) {
  const shown = new Map(requests.slice(0, MOST_ROWS).map((request) => [request.id, request]));
  for (const [id, row] of rows) {
    if (shown.has(id)) continue;
    row.remove();
    rows.delete(id);
  }
  for (const [id, request] of shown) {
    if (!rows.has(id)) rows.set(id, byId("request-rows").appendChild(newRow(request)));
    Object.values(COLUMNS).forEach((read, at) => {
      const cell = rows.get(id).cells[at];
      const text = String(read(request) ?? "-");
      if (cell.textContent !== text) fill(cell, text);
    });
  }
  fill(
    byId("request-count"),
    `${counted(total, "open request")}.`,
    shown.size < total && ` The oldest ${shown.size} are shown.`,
    !complete && " Not every router answered, so there may be more.",
  );
}

function newRow({ id, tenant }) {
  const onclick = ({ target }) => stop(id, tenant, target);
  const cells = Object.keys(COLUMNS).map(() => el("td", {}));
  return el("tr", {}, cells, el("td", {}, el("button", { onclick }, "Stop")));
}

async function stop(id, tenant, button) {
  // Rows move up as requests end, so a click may land on another than the one that was meant.
  if (!confirm(`Stop request ${id} of ${tenant}? Its client gets an error.`)) return;
  button.disabled = true;
  fill(byId("request-problem"));
  try {
    await callJson(`requests/${id}/stop`, { body: {} });
  } catch (error) {
    fill(byId("request-problem"), error.message);
    button.disabled = false;
  }
  poll();
}

export function offerRequests(allowed) {
  byId("open-requests").hidden = !allowed;
  if (!allowed) dialog.close();
}

fill(
  byId("request-columns"),
  [...Object.keys(COLUMNS), "Action"].map((name) => el("th", { scope: "col" }, name)),
);
byId("open-requests").addEventListener("click", () => {
  fill(byId("request-problem"));
  dialog.showModal();
  poll();
});
byId("close-requests").addEventListener("click", () => dialog.close());
document.addEventListener("visibilitychange", poll);
