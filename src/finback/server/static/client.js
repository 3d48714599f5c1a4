// Talks to the server. The key lasts as long as the tab.

const TIMEOUT_MS = 10_000;
const ADVICE = "Check that finback serve is running and that this device can reach it.";
const UNREACHABLE = `The server does not answer. ${ADVICE}`;
const BROKEN = `The connection ended before the answer did. ${ADVICE}`;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function setKey(key) {
  sessionStorage.setItem("key", key);
}

export function hasKey() {
  return sessionStorage.getItem("key") !== null;
}

export async function readStatus() {
  return readJson("status");
}

export async function parseMarkdown(text) {
  return readJson("page/markdown", { method: "POST", body: JSON.stringify({ text }) });
}

/** Yields the chunks of a chat completion. Aborting `signal` makes the server stop its work. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length);
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error(BROKEN);
}

async function readJson(path, options) {
  const response = await request(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch(failWith(UNREACHABLE));
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers["x-api-key"] = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers }).catch(failWith(UNREACHABLE));
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  // An error in another shape comes from a proxy.
  const message = answer?.error?.message ?? `HTTP ${response.status}. ${ADVICE}`;
  throw new Refusal(message, response.status);
}

/** Returns a handler that replaces the browser's own words, such as "Failed to fetch". */
function failWith(message) {
  return (cause) => {
    throw cause.name === "AbortError" ? cause : new Error(message, { cause });
  };
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(failWith(BROKEN));
  let rest = "";
  for (let part = await read(); !part.done; part = await read()) {
    const complete = (rest + part.value).split("\n");
    rest = complete.pop();
    yield* complete;
  }
}
