// A labelled bar that shows a share of a whole.

import { element } from "./dom.js";

export function gauge(label, reading, part, whole, kind = "") {
  const filled = element("div");
  filled.style.width = `${whole ? Math.min(100, (100 * part) / whole) : 0}%`;
  return element(
    "div",
    { class: "gauge" },
    row(label, reading),
    element("div", { class: `bar ${kind}` }, filled),
  );
}

export function row(label, reading) {
  return element("div", { class: "row" }, element("span", {}, label), element("span", {}, reading));
}
