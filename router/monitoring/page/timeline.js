// A bar for each recent request, divided into its intervals. All bars share one time axis.

import { byId, count, duration, element, styled } from "./dom.js";

const INTERVALS = ["queue", "prefill", "transfer", "decode"];

byId("intervals").append(...INTERVALS.map((interval) => element("span", "", element("i", interval), interval)));

export function showTimeline(requests, now) {
  if (!requests.length) {
    byId("timeline").replaceChildren(element("span", "faint", "None yet."));
    return;
  }
  const first = requests[0].arrived;
  const last = Math.max(...requests.map((request) => request.arrived + length(request)));
  const share = (seconds) => `${(100 * seconds) / (last - first || 1)}%`;
  const ends = [first, last].map((time) => element("span", "", `${duration(Math.max(0, now - time))} ago`));
  byId("timeline").replaceChildren(
    ...requests.map((request) => row(request, first, share)),
    element("div", "scale", element("div", "axis faint", ...ends)),
  );
}

const length = (request) => Object.values(request.intervals).reduce((sum, seconds) => sum + seconds);

function row(request, first, share) {
  const intervals = Object.entries(request.intervals).filter(([, seconds]) => seconds > 0);
  const bars = intervals.map(([interval, seconds]) => styled(element("span", interval), { width: share(seconds) }));
  if (bars.length) styled(bars[0], { marginLeft: share(request.arrived - first) });
  const cached = request.cached_tokens ? ` (${count(request.cached_tokens)} cached)` : "";
  const state = request.finish_reason ?? (request.outputs ? "streaming" : "waiting");
  const node = element(
    "div",
    "request",
    element("span", "faint", [...new Set([request.prefill, request.decode])].join(" → ")),
    element("span", "", `${count(request.prompt_tokens)} in${cached}, ${count(request.outputs)} out`),
    element("div", "track", ...bars),
    element("span", state === "error" ? "problem" : "faint", state),
  );
  node.title = [request.id, ...intervals.map(([interval, seconds]) => `${interval} ${duration(seconds)}`)].join("\n");
  return node;
}
