// A line for each worker or router that was lost, newest first, with what has taken its place.

import { byId, duration, element } from "./dom.js";

export function showLosses({ losses, workers, routers, now }) {
  const states = new Map([...workers, ...routers].map(({ id, state }) => [id, state]));
  byId("losses-card").hidden = !losses.length;
  byId("losses").replaceChildren(...losses.map((loss) => row(loss, states.get(loss.replacement), now)).reverse());
}

function row({ id, at, reason, replacement }, state, now) {
  const cause = reason ? `: ${reason}.` : ".";
  const requests = id.startsWith("router-") ? " Its connections were closed, and its requests are no longer listed." : "";
  const next = replacement
    ? ` ${replacement} took its place${state ? `, and is ${state}` : ""}.`
    : " Nothing has taken its place.";
  return element(
    "div",
    "loss",
    element("span", "faint", `${duration(now - at)} ago`),
    element("span", "", element("span", "problem", `${id} was lost`), cause, requests, next),
  );
}
