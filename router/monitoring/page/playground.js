// The box for trying a prompt. Each token is coloured by its exit depth.

import { byId, duration, element, plural, styled, workerNames } from "./dom.js";
import { events } from "./server.js";

const form = byId("playground");
let model = null;
let running = null;

export function setUpPlayground(status) {
  model = status;
  offer("chat-field", status.has_chat);
  offer("images-field", status.has_chat && status.has_images);
  offer("loops-field", status.limits?.loops > 1);
  offer("gate-field", status.limits?.has_gate);
  byId("prompt").placeholder = status.has_tokenizer ? "Ask something" : "Token ids, such as 1 2 3";
}

// A field that the model lacks is disabled as well as hidden, so it is neither checked nor sent.
function offer(id, isOffered) {
  byId(id).hidden = byId(id).querySelector("input").disabled = !isOffered;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  setRunning(new AbortController());
  for (const id of ["thought", "answer", "calls", "reply-problem", "depths"]) byId(id).replaceChildren();
  await generate(running.signal);
  setRunning(null);
});

function setRunning(controller) {
  running = controller;
  form.noValidate = Boolean(running); // Stop must work whatever the fields hold
  byId("send").textContent = running ? "Stop" : "Send";
}

async function generate(signal) {
  const began = performance.now();
  const tokensByDepth = new Map();
  const facts = [];
  const showFacts = () => (byId("reply-facts").textContent = facts.join(" · "));
  byId("reply-facts").textContent = "waiting for the first token";
  try {
    for await (const { choices } of events(...(await buildRequest()), signal)) {
      const [choice] = choices;
      if (!choice) continue;
      const [depth] = choice.exit_depths ?? [];
      showPieces(choice, depth);
      if (depth) {
        if (!tokensByDepth.size) facts.push(`first token after ${duration((performance.now() - began) / 1e3)}`);
        tokensByDepth.set(depth, (tokensByDepth.get(depth) ?? 0) + 1);
        showLegend(tokensByDepth);
      }
      if (choice.pdloop) facts.push(workerNames(choice.pdloop));
      if (choice.pdloop?.resumes) facts.push(plural(choice.pdloop.resumes, "resume"));
      if (choice.finish_reason) facts.push(choice.finish_reason);
      showFacts();
    }
  } catch (error) {
    if (signal.aborted) facts.push("stopped");
    else byId("reply-problem").textContent = error.message;
  }
  showFacts();
}

// One token may add to the thought, the answer and the calls at once, or to none of them.
function showPieces({ text, delta, token_ids: tokens }, depth) {
  const show = (id, piece) => {
    const span = byId(id).appendChild(element("span", "", piece));
    if (depth) styled(span, { background: colour(depth) }).title = plural(depth, "loop");
  };
  if (delta?.reasoning) show("thought", delta.reasoning);
  show("answer", (model.has_tokenizer ? (text ?? delta?.content) : tokens?.map((id) => `${id} `).join("")) ?? "");
  for (const { function: call } of delta?.tool_calls ?? []) {
    if (call.name) byId("calls").append(`${byId("calls").hasChildNodes() ? "\n" : ""}${call.name} `);
    show("calls", call.arguments ?? "");
  }
}

async function buildRequest() {
  const filled = [...new FormData(form)].filter(([, value]) => value !== "");
  const fields = Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
  const body = { ...fields, stream: true, return_token_ids: true };
  const text = byId("prompt").value;
  const images = await Promise.all([...byId("images").files].map(imagePart));
  if (images.length || (model.has_chat && byId("chat").checked)) {
    const content = images.length ? [...images, { type: "text", text }] : text;
    return ["v1/chat/completions", { ...body, messages: [{ role: "user", content }] }];
  }
  const prompt = model.has_tokenizer ? text : text.match(/[^\s,[\]]+/g)?.map(Number);
  return ["v1/completions", { ...body, prompt }];
}

function imagePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// The colour goes from orange for one loop, through green, to blue for the full depth.
function colour(depth) {
  const loops = model.limits?.loops;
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
