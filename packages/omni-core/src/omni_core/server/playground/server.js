// Calls to the server that gave this page. Paths are relative, so a proxy may add a prefix.

let key = "";

/** Sends this API key with every later call. */
export function useKey(text) {
  key = text.trim();
}

async function send(path, { body, ...options } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  try {
    return await fetch(path, { method: body ? "POST" : "GET", headers, body, cache: "no-store", ...options });
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new Error("The server does not answer. Check that it is running.");
  }
}

/** Returns the response to a request, or throws a refusal in the server's own words. */
export async function call(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
}

export const json = async (path, options) => (await call(path, options)).json();

/** Returns the server's health report, which a 503 carries just as a 200 does. */
export const health = async () => (await send("health", { signal: AbortSignal.timeout(10_000) })).json();

/** Yields each server-sent event. */
export async function* events(path, options) {
  const reader = (await call(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read();
    if (piece.done) return;
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: {")) continue;
      options.signal.throwIfAborted();
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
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
