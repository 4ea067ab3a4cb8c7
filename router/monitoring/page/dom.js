// DOM and formatting helpers. Strings only ever become text nodes, so they cannot inject HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export const count = (number) => Math.round(number).toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const workerNames = ({ prefill, decode }) => [...new Set([prefill, decode])].join(" → ");

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(number || 1) / 10));
  const size = number / 1024 ** power;
  return `${size.toFixed(power && size < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds >= 7200) return `${count(seconds / 3600)} h`;
  if (seconds >= 120) return `${count(seconds / 60)} min`;
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
