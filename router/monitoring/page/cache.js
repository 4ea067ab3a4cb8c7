// Where the tokens of prompts came from, and how full each tier of the cache is.

import { byId, bytes, count, element, styled } from "./dom.js";

export function showCache(promptTokens, workers) {
  const origins = Object.entries(promptTokens);
  const total = origins.reduce((sum, [, tokens]) => sum + tokens, 0);
  const label = ([origin, tokens]) => {
    const share = total ? ` (${count((100 * tokens) / total)}%)` : "";
    return element("span", "", element("i", `from-${origin}`), `${origin} ${count(tokens)}${share}`);
  };
  byId("origins").replaceChildren(...origins.map(label));
  byId("origins-bar").replaceChildren(...origins.map(([origin, tokens]) => part(origin, tokens, total)));
  byId("tiers").replaceChildren(...ownTiers(workers), ...disks(workers));
}

function ownTiers(workers) {
  const row = ({ id, tiers }, tier) => (tiers[tier] ? [tierRow(`${id} ${tier}`, tier, tiers[tier])] : []);
  return ["pool", "host"].flatMap((tier) => workers.flatMap((worker) => row(worker, tier)));
}

// The workers of a host share its folder. Each knows how full that was at its own last write.
function disks(workers) {
  const fullest = new Map();
  for (const { host, tiers } of workers.filter((worker) => worker.tiers.disk)) {
    if (tiers.disk.used_bytes >= (fullest.get(host)?.used_bytes ?? 0)) fullest.set(host, tiers.disk);
  }
  return [...fullest].map(([host, usage]) => tierRow(fullest.size > 1 ? `disk of ${host}` : "disk", "disk", usage));
}

function tierRow(title, tier, { used_bytes: used, max_bytes: max }) {
  return element(
    "div",
    "tier",
    element("div", "axis", element("span", "", title), element("span", "faint", `${bytes(used)} of ${bytes(max)}`)),
    element("div", "pool", part(tier, used, max)),
  );
}

function part(origin, amount, whole) {
  return styled(element("div", `from-${origin}`), { width: `${(100 * amount) / (whole || 1)}%` });
}
