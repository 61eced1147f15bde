// Talks to the server that sent the page. Paths are relative, so a gateway may add a prefix.

export const KEY_ITEM = "tokenyard-key";

// What a proxy answers while it has no server to go to.
const NO_SERVER = [404, 502, 503, 504];

/** Has a "refused" event, with the reason as its `detail`, when the server turns the key down. */
export const keyEvents = new EventTarget();

function refusal({ message, param, code }, status) {
  if (status === 401 || code === "invalid_api_key") {
    keyEvents.dispatchEvent(new CustomEvent("refused", { detail: message }));
  }
  return Object.assign(new Error(message), { status, param });
}

/** A GET, or with `body` a POST. Anything but success is thrown, in the server's words. */
export async function call(path, { body, signal } = {}) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const request = new Request(path, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  const reply = await fetch(request).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  // A proxy's refusal is not JSON.
  const fault = (await reply.json().catch(() => null))?.error;
  if (fault?.message) throw refusal(fault, reply.status);
  if (NO_SERVER.includes(reply.status)) {
    throw refusal({ message: `The server is starting or is down (status ${reply.status}).` }, 503);
  }
  throw refusal({ message: `The server answered with status ${reply.status}.` }, reply.status);
}

export const callJson = async (path, options) => (await call(path, options)).json();

/** The data of a stream's events, in the batches in which they came. A cut stream throws. */
export async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = (error) => {
    if (error.name === "AbortError") throw error;
    return { done: true };
  };
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(broken);
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6));
    const events = data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    yield events.filter((event) => !event.error);
    const failure = events.find((event) => event.error);
    if (failure) throw refusal(failure.error);
    if (data.includes("[DONE]")) return;
  }
}

/** Makes a source of signals, each of which aborts the one before it. */
export function latestOnly() {
  let latest;
  return () => {
    latest?.abort();
    latest = new AbortController();
    return latest.signal;
  };
}
