// This module polls the cluster's status once a second, and passes it to each part of the page.

import { byId, count } from "./dom.js";
import { setUpPlayground } from "./playground.js";
import { showPlots } from "./plots.js";
import { hasKey, request, setKey } from "./server.js";
import { showTimeline } from "./timeline.js";
import { showWorkers } from "./workers.js";

const POLL_INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;
const main = document.querySelector("main");

async function refresh() {
  try {
    const response = await request("internal/status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    show(await response.json());
  } catch (error) {
    if (error.status === 401) return askForKey();
    summarise("the router does not answer", true);
    main.classList.add("stale");
  }
  setTimeout(refresh, POLL_INTERVAL_MS);
}

function show(status) {
  main.hidden = false;
  main.classList.remove("stale");
  byId("model").textContent = status.model;
  const ready = status.workers.filter((worker) => worker.state === "ready").length;
  summarise(
    `${ready} of ${status.workers.length} workers ready · ` +
      `${count(status.running)} streaming · ${count(status.waiting)} waiting`,
    ready < status.workers.length,
  );
  showWorkers(status.workers);
  showPlots(status.seconds);
  showTimeline(status.requests, status.now);
  setUpPlayground(status);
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
