// Plots of throughput and latency, with a point for each second.

import { byId, count, duration, element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";

export function showPlots(seconds) {
  const series = (name, stat) => seconds.map((second) => second[name]?.[stat] ?? null);
  byId("plots").replaceChildren(
    plot("Tokens a second", count, { mean: seconds.map((second) => second.tokens) }),
    plot("Time to first token", duration, { "mean dots": series("first_token_s", "mean") }),
    plot("Token gap, mean and worst", duration, { max: series("gap_s", "max"), mean: series("gap_s", "mean") }),
  );
}

// `lines` maps a path's class to its values, and the last line gives the value beside the title.
function plot(title, format, lines) {
  const headline = Object.values(lines).at(-1);
  const latest = headline.findLast((value) => value !== null);
  const top = Math.max(0, ...Object.values(lines).flat());
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `-1 -0.04 ${headline.length + 1} 1.08`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [name, values] of Object.entries(lines)) {
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("class", name);
    path.setAttribute("d", pathData(values, top || 1, !name.includes("dots")));
  }
  return element(
    "div",
    "card",
    element("h2", "", title, element("span", "legend", latest === undefined ? "" : `last ${format(latest)}`)),
    element("div", "faint", top ? format(top) : "nothing yet"),
    svg,
    element("div", "axis faint", element("span", "", `${headline.length} s ago`), element("span", "", "now")),
  );
}

// A second with no value breaks the line, and a lone value shows as a dot.
function pathData(values, top, isConnected) {
  const step = (value, x) => {
    const continues = isConnected && x > 0 && values[x - 1] !== null;
    return `${continues ? "L" : "M"}${x} ${1 - value / top}h0`;
  };
  return values.map((value, x) => (value === null ? "" : step(value, x))).join("");
}
