// Requests to the router. Paths are relative, so the page also works behind a proxy's prefix.

const KEY = "pdloop key"; // the API key's name in sessionStorage, which only this tab sees

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export const setKey = (key) => sessionStorage.setItem(KEY, key.trim().replace(/[^!-~]/g, "?"));

export async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `HTTP ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

// Post a body, and yield each chunk of the streamed reply. An error event is thrown.
export async function* events(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  let data = [];
  for await (const line of lines(response)) {
    // Comments, such as keep-alives, and the other fields of an event carry nothing to show.
    if (line.startsWith("data:")) data.push(line.slice("data:".length));
    if (line) continue;
    const text = data.join("\n").trim();
    data = [];
    if (text === "[DONE]") return;
    if (!text) continue;
    const event = JSON.parse(text);
    if (event.error) throw new Error(event.error.message);
    yield event;
  }
  throw new Error("the reply broke off");
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const complete = (rest + value).split(/\r?\n/);
    rest = complete.pop();
    yield* complete;
  }
}
