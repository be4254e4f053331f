// Calls to the server that gave this page. Paths are relative, so a proxy may add a prefix.

const POLL_TIMEOUT_MS = 10_000;
const OUTAGE_STATUSES = [401, 502, 503, 504];

let key = ""; // It is never stored.

/** A request that the server refused, or did not finish. */
export class RequestError extends Error {
  /** `isOutage` means that the server's state is the cause, and not the request. */
  constructor(message, { code, isOutage = false } = {}) {
    super(message);
    this.code = code;
    this.isOutage = isOutage;
  }
}

export const cutOff = () => new RequestError("The connection was lost before the answer ended.", { isOutage: true });

/** Returns the error for an `error` object of the server's, in its own words. */
export function refusal(error, status) {
  const isOutage = OUTAGE_STATUSES.includes(status) || /^(shutting_down|stage_|model_not_found)/.test(error?.code);
  return new RequestError(error?.message ?? `The server answered ${status}.`, { code: error?.code, isOutage });
}

/** Sends this API key with every later call. */
export function useKey(text) {
  key = text.trim();
}

// A seed has up to 63 bits, and a number only 53. So it is sent from a BigInt, and read as text.
function stringify(body) {
  const members = Object.entries(body).map(
    ([name, value]) => `${JSON.stringify(name)}:${typeof value === "bigint" ? value : JSON.stringify(value)}`,
  );
  return `{${members.join(",")}}`;
}

const parse = (text) => JSON.parse(text.replace(/([{,]\s*"seed":)\s*(\d+)/g, '$1"$2"'));

/** Returns a body for fields among which there may be a file. */
export function multipart(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return body;
}

async function send(path, { body, ...options } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = stringify(body);
  }
  try {
    return await fetch(path, { method: body ? "POST" : "GET", headers, body, cache: "no-store", ...options });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new RequestError("The server does not answer. Check that it is running.", { isOutage: true });
  }
}

/** Returns the response to a request, or throws a refusal. */
export async function call(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw refusal(answer?.error, response.status);
}

function failedRead(error) {
  throw error.name === "AbortError" ? error : cutOff();
}

export const json = async (path, options) => parse(await (await call(path, options)).text().catch(failedRead));

export const blob = async (path, options) => (await call(path, options)).blob().catch(failedRead);

/** Returns the options of a request that is repeated, and so must not hang. */
export const polling = () => ({ signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

/** Returns the server's health report, which a 503 carries just as a 200 does. */
export const health = async () => (await send("health", polling())).json();

/** Yields each server-sent event. The caller must check that the last one has come. */
export async function* events(path, options) {
  const reader = (await call(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read().catch(failedRead);
    if (piece.done) return;
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: {")) continue;
      options.signal.throwIfAborted();
      const event = parse(line.slice("data: ".length));
      if (event.error) throw refusal(event.error);
      yield event;
    }
  }
}

/** Opens a WebSocket. A browser's takes no header, so the key goes in a subprotocol, escaped. */
export function openSocket(path) {
  const url = new URL(path, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const escaped = key.replace(/[^\w.-]/g, (character) => `%${character.charCodeAt(0).toString(16)}`);
  return new WebSocket(url, ["realtime", ...(key ? [`openai-insecure-api-key.${escaped}`] : [])]);
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
export const toBase64 = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));
