// A card for each role, with each worker's load and pool, and a card for the routers.

import { byId, count, element, plural, styled } from "./dom.js";

const ROLES = { prefill: "Prefill", decode: "Decode", both: "Prefill and decode" };

export function showWorkers(workers, routers) {
  const cards = Object.entries(ROLES).flatMap(([role, title]) => {
    const rows = workers.filter((worker) => worker.role === role).map(row);
    return rows.length ? [element("div", "card", element("h2", "", title), ...rows)] : [];
  });
  byId("workers").replaceChildren(...cards, element("div", "card", element("h2", "", "Routers"), ...routers.map(routerRow)));
}

function routerRow({ id, state }) {
  return element("div", "router", element("span", "", id), element("span", state === "ready" ? "faint" : "problem", state));
}

function row(worker) {
  const load =
    worker.state === "ready"
      ? element("span", "faint", `${plural(worker.requests, "request")} · ${plural(worker.leases, "lease")}`)
      : element("span", "problem", worker.state);
  const pages = element("span", "faint", `${count(worker.pages_used)} of ${plural(worker.pages_total, "page")} held`);
  const ranks = worker.pids.length > 1 ? ` · ${plural(worker.pids.length, "rank")}` : "";
  const width = `${(100 * worker.pages_used) / (worker.pages_total || 1)}%`;
  return element(
    "div",
    "worker",
    element("div", "", element("span", "", worker.id + ranks), load, pages),
    element("div", "pool", styled(element("div", worker.role), { width })),
  );
}
