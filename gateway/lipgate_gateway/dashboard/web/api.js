// The HTTP client and the polling loop. A failed request rejects with an Error whose message can be displayed.

export const MAX_EXPORT_ROWS = 100_000;
export const STALL_TIMEOUT_MS = 2000; // after which the user is told that a request is still waiting

const GET_TIMEOUT_MS = 15_000;
const RETRY_DELAY_MS = 2000;
const BACKOFF_FACTOR = 5; // The delay is this multiple of a slow poll's duration, up to this multiple of the interval.
const HTTP_UNAUTHORIZED = 401;
const NO_ANSWER_MESSAGE = "The gateway does not answer.";

async function fetchJson(url, options) {
  let response;
  let text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    throw new Error(NO_ANSWER_MESSAGE);
  }
  if (response.status === HTTP_UNAUTHORIZED) location.reload();
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  if (response.ok && isJson) return JSON.parse(text);
  const message = isJson ? JSON.parse(text).error : `The gateway answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// An array value repeats its parameter, and null omits it.
export function buildUrl(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values ?? []].flat().map((value) => [name, value]));
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

export function getJson(path, query, signal) {
  return fetchJson(buildUrl(path, query), { signal: AbortSignal.any([signal, AbortSignal.timeout(GET_TIMEOUT_MS)]) });
}

export function postJson(path, body, signal) {
  return fetchJson(path, { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body), signal });
}

// Calls the async function `load(signal)` every `intervalMs` while the page is visible. `onStatus` receives null after
// a success, and an error after a failure or while the server stalls. Returns a function that aborts the current poll
// and starts another.
export function startPolling(load, intervalMs, onStatus) {
  let controller = null;
  let nextPollTimer = null;
  let stallTimer = null; // outlasts aborted polls, so that clicking around does not postpone the error

  async function poll() {
    clearTimeout(nextPollTimer);
    controller?.abort();
    controller = new AbortController();
    const { signal } = controller;
    const startTime = performance.now();
    stallTimer ??= setTimeout(() => onStatus(new Error(NO_ANSWER_MESSAGE)), STALL_TIMEOUT_MS);
    const error = await load(signal).then(
      () => null,
      (reason) => reason,
    );
    if (signal.aborted) return;
    clearTimeout(stallTimer);
    stallTimer = null;
    onStatus(error);
    const backoffMs = BACKOFF_FACTOR * Math.min(performance.now() - startTime, intervalMs);
    if (!document.hidden) nextPollTimer = setTimeout(poll, error ? RETRY_DELAY_MS : Math.max(intervalMs, backoffMs));
  }

  document.addEventListener("visibilitychange", poll);
  poll();
  return poll;
}

// Makes the dashboard poll immediately.
export const requestRefresh = () => dispatchEvent(new Event("refresh"));
