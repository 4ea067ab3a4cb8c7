// This module polls the cluster's status once a second, and passes it to each part of the page.

import { showCache } from "./cache.js";
import { byId, count } from "./dom.js";
import { showLosses } from "./losses.js";
import { setUpPlayground } from "./playground.js";
import { showPlots } from "./plots.js";
import { hasKey, request, setKey } from "./server.js";
import { showTimeline } from "./timeline.js";
import { showWorkers } from "./workers.js";

const POLL_INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;
const main = document.querySelector("main");

async function refresh() {
  let status = null;
  try {
    const response = await request("internal/status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    status = await response.json();
  } catch (error) {
    if (error.status === 401) return askForKey();
    summarise(error.status ? error.message : "the router does not answer", true);
    main.classList.add("stale");
  }
  setTimeout(refresh, POLL_INTERVAL_MS);
  if (status) show(status);
}

function show(status) {
  main.hidden = false;
  main.classList.remove("stale");
  byId("model").textContent = byId("model").title = status.model;
  const isReady = (member) => member.state === "ready";
  const ready = `${status.workers.filter(isReady).length} of ${status.workers.length} workers ready`;
  const parts = [status.problem, ready, `${count(status.running)} streaming`, `${count(status.waiting)} waiting`];
  const members = [...status.workers, ...status.routers];
  summarise(parts.filter(Boolean).join(" · "), Boolean(status.problem) || !members.every(isReady));
  showWorkers(status.workers, status.routers);
  showExplanation(status.explanation);
  showLosses(status);
  showCache(status.prompt_tokens, status.workers);
  showPlots(status.seconds);
  showTimeline(status.requests, status.now);
  setUpPlayground(status);
}

function showExplanation({ short, verdict, advice }) {
  byId("verdict").textContent = verdict;
  byId("verdict").classList.toggle("problem", Boolean(short));
  byId("advice").textContent = advice;
}

function summarise(text, isProblem) {
  byId("summary").textContent = text;
  byId("summary").classList.toggle("problem", isProblem);
}

function askForKey() {
  main.hidden = true;
  byId("login").hidden = false;
  byId("login-problem").textContent = hasKey() ? "That key is wrong." : "";
  summarise("locked", false);
  byId("key").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  event.target.reset();
  event.target.hidden = true;
  refresh();
});

refresh();
