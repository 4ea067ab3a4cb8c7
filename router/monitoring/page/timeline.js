// A bar for each recent request, divided into its intervals. All bars share one time axis.

import { byId, count, duration, element, plural, styled, workerNames } from "./dom.js";

const INTERVALS = ["queue", "prefill", "transfer", "decode"];
const LEGEND = [...INTERVALS, "interrupted"];

byId("intervals").append(...LEGEND.map((name) => element("span", "", element("i", name), name)));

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

function length({ intervals, interruptions }) {
  const total = Object.values(intervals).reduce((sum, seconds) => sum + seconds);
  return Math.max(total, ...interruptions.map((interruption) => interruption.after_s));
}

function row(request, first, share) {
  // A bar at the very end is moved left by its least width, so that it stays on the track.
  const bar = (name, start, seconds) =>
    styled(element("span", name), {
      left: `min(${share(request.arrived - first + start)}, 100% - 2px)`,
      width: share(seconds),
    });
  const intervals = Object.entries(request.intervals).filter(([, seconds]) => seconds > 0);
  let end = 0;
  const bars = intervals.map(([interval, seconds]) => {
    end += seconds;
    return bar(interval, end - seconds, seconds);
  });
  const marks = request.interruptions.map((interruption) => bar("interrupted", interruption.after_s, 0));
  const loaded = Object.entries(request.loaded_tokens).filter(([, tokens]) => tokens);
  const sources = loaded.map(([source, tokens]) => `, ${count(tokens)} from ${source}`).join("");
  const cached = request.cached_tokens ? ` (${count(request.cached_tokens)} cached${sources})` : "";
  const state = request.finish_reason ?? openState(request);
  const node = element(
    "div",
    "request",
    element("span", "faint", workerNames(request)),
    element("span", "", `${count(request.prompt_tokens)} in${cached}, ${count(request.outputs)} out`),
    element("div", "track", ...bars, ...marks),
    element("span", state === "error" ? "state problem" : "state faint", state),
    ...request.interruptions.map(interruptionNote),
  );
  node.title = [request.id, ...intervals.map(([interval, seconds]) => `${interval} ${duration(seconds)}`)].join("\n");
  return node;
}

function openState({ outputs, interruptions }) {
  if (interruptions.at(-1)?.outputs === outputs) return "resuming";
  return outputs ? "streaming" : "waiting";
}

function interruptionNote(interruption) {
  const { outputs, cause } = interruption;
  const when = outputs ? `after ${plural(outputs, "token")}` : "before its first token";
  return element("div", "interruption problem", `moved from ${workerNames(interruption)} ${when}: ${cause}`);
}
