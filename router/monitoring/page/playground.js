// The box for trying a prompt. Each token is coloured by its exit depth.

import { byId, duration, element, plural, styled } from "./dom.js";
import { events } from "./server.js";

const form = byId("playground");
let model = null;
let running = null;

export function setUpPlayground(status) {
  model = status;
  byId("chat-field").hidden = !status.has_chat;
  byId("loops-field").hidden = !(status.limits?.loops > 1);
  byId("gate-field").hidden = !status.limits?.has_gate;
  byId("prompt").placeholder = status.has_tokenizer ? "Ask something" : "Token ids, such as 1 2 3";
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  byId("send").textContent = "Stop";
  for (const id of ["reply", "reply-facts", "reply-problem", "depths"]) byId(id).replaceChildren();
  try {
    await generate(running.signal);
  } catch (error) {
    if (!running.signal.aborted) byId("reply-problem").textContent = error.message;
  }
  running = null;
  byId("send").textContent = "Send";
});

async function generate(signal) {
  const began = performance.now();
  const tokensByDepth = new Map();
  let firstToken = null;
  for await (const { choices } of events(...buildRequest(), signal)) {
    const [{ text, delta, token_ids: [token], exit_depths: [depth], pdloop }] = choices;
    firstToken ??= (performance.now() - began) / 1e3;
    const shown = model.has_tokenizer ? (text ?? delta.content) : `${token} `;
    const span = styled(element("span", "", shown), { background: colour(depth) });
    span.title = plural(depth, "loop");
    byId("reply").append(span);
    tokensByDepth.set(depth, (tokensByDepth.get(depth) ?? 0) + 1);
    showLegend(tokensByDepth);
    const workers = pdloop ? ` · ${[...new Set([pdloop.prefill, pdloop.decode])].join(" → ")}` : "";
    byId("reply-facts").textContent = `first token after ${duration(firstToken)}${workers}`;
  }
}

function buildRequest() {
  const filled = [...new FormData(form)].filter(([, value]) => value !== "");
  const fields = Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
  const body = { ...fields, stream: true, return_token_ids: true };
  const text = byId("prompt").value;
  if (model.has_chat && byId("chat").checked) {
    return ["v1/chat/completions", { ...body, messages: [{ role: "user", content: text }] }];
  }
  const prompt = model.has_tokenizer ? text : text.match(/[^\s,[\]]+/g)?.map(Number);
  return ["v1/completions", { ...body, prompt }];
}

// The colour goes from orange for one loop, through green, to blue for the full depth.
function colour(depth) {
  const { loops } = model.limits;
  const share = loops > 1 ? (depth - 1) / (loops - 1) : 1;
  return `oklch(72% 0.16 ${30 + 230 * share} / 0.4)`;
}

function showLegend(tokensByDepth) {
  const entries = [...tokensByDepth].sort(([a], [b]) => a - b).map(([depth, tokens]) => {
    const swatch = styled(element("i", ""), { background: colour(depth) });
    return element("span", "", swatch, `${plural(depth, "loop")}: ${plural(tokens, "token")}`);
  });
  byId("depths").replaceChildren(...entries);
}
