// The rate of one of the engine's running totals, over the last two minutes.

import { element, svgElement } from "./dom.js";
import { count } from "./format.js";

const WINDOW_S = 120;
const HEIGHT = 100;

export class RatePlot {
  #last = null;
  #points = [];
  #value = element("strong", {}, "0");
  #peak = element("span");
  #area = svgElement("polygon");
  #line = svgElement("polyline");

  constructor(title) {
    const frame = { viewBox: `${-WINDOW_S} 0 ${WINDOW_S} ${HEIGHT}`, preserveAspectRatio: "none" };
    const reading = element("span", {}, this.#value, " tokens/s");
    this.node = element(
      "figure",
      { class: `plot ${title.toLowerCase()}` },
      element("figcaption", { class: "row" }, element("span", {}, title), reading),
      svgElement("svg", { ...frame, "aria-hidden": "true" }, this.#area, this.#line),
      element("div", { class: "row faint" }, element("span", {}, "last 2 minutes"), this.#peak),
    );
  }

  add(clock, total) {
    const last = this.#last;
    this.#last = { clock, total };
    if (!last || total < last.total || clock <= last.clock) {
      this.#points = []; // the first reading, or the server has restarted
      return;
    }
    const rate = (total - last.total) / (clock - last.clock);
    this.#points = this.#points.filter((point) => point.clock > clock - WINDOW_S);
    this.#points.push({ clock, rate });
    this.#draw(clock, rate);
  }

  #draw(now, latest) {
    const peak = Math.max(...this.#points.map((point) => point.rate));
    const scale = (0.9 * HEIGHT) / (peak || 1);
    const line = this.#points.map(({ clock, rate }) => `${clock - now},${HEIGHT - rate * scale}`);
    const floor = [`0,${HEIGHT}`, `${this.#points[0].clock - now},${HEIGHT}`];
    this.#line.setAttribute("points", line.join(" "));
    this.#area.setAttribute("points", [...line, ...floor].join(" "));
    this.#value.textContent = count(latest);
    this.#peak.textContent = `peak ${count(peak)}`;
  }
}
