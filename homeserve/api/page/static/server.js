// The two calls to the daemon. Addresses are relative, since a proxy may serve it under a path of its own.

const SESSION_LIMIT_MS = 8000;
const UPLOAD_LIMIT_MS = 120_000;
const SILENCE_LIMIT_MS = 60_000; // the daemon writes every 5 s, unless its box is short of memory or time
// The codes that mean a refused key. The last two come when the daemon is reached by a name that it does not know.
const KEY_CODES = ["invalid_api_key", "host_not_allowed", "origin_not_allowed"];

/** A failed call. Its `code` is the daemon's error code, or "locked" for a refused key, or "offline". */
export class Failure extends Error {
  constructor({ code = "offline", message = "" } = {}) {
    super(message);
    this.code = KEY_CODES.includes(code) ? "locked" : code;
  }
}

async function call(route, key, options) {
  // Not Authorization, which a proxy in front may want for a password of its own.
  const headers = { ...options.headers, ...(key && { "X-Api-Key": key }) };
  const response = await fetch(`chat/${route}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Failure(body.error ?? { code: response.status === 413 ? "body_too_large" : "offline" });
}

const asFailure = (error) => (error instanceof Failure ? error : new Failure());

/** Fetch the name of this key's owner and the list of models. Throws a Failure. */
export async function fetchSession(key) {
  try {
    return await (await call("session", key, { signal: AbortSignal.timeout(SESSION_LIMIT_MS) })).json();
  } catch (error) {
    throw asFailure(error);
  }
}

/** Yields the reply's events up to the one that ends it. Throws a Failure, also when `stopper` is aborted. */
export async function* streamReply(key, request, stopper) {
  let watchdog = setTimeout(() => stopper.abort(), UPLOAD_LIMIT_MS);
  try {
    const response = await call("reply", key, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Homeserve-Class": "chat" },
      body: JSON.stringify({ ...request, stream: true, truncate: true }),
      signal: stopper.signal,
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => stopper.abort(), SILENCE_LIMIT_MS);
      const { value, done } = await reader.read();
      if (done) throw new Failure();
      const lines = (unfinished + value).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter((line) => line.startsWith("data: "))) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new Failure(event.error);
        yield event;
        if (event.end) return;
      }
    }
  } catch (error) {
    throw asFailure(error);
  } finally {
    clearTimeout(watchdog);
  }
}
