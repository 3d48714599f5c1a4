// The picture of where the model runs: nodes, their devices, and what each device holds.

import { element } from "./dom.js";
import { bytes, count } from "./format.js";
import { gauge, row } from "./gauge.js";

export function renderPlacement({ placement, experts }) {
  const { stages, reason } = placement;
  const layers = Math.max(0, ...stages.map((stage) => stage.layers.stop));
  const nodes = groupBy(stages, "node").map(([node, held]) =>
    element(
      "div",
      { class: "node" },
      element("h3", {}, node === "local" ? "This machine" : node),
      groupBy(held, "device").map(([device, own]) => renderDevice(device, own, layers)),
    ),
  );
  if (experts.hit_rate !== null) {
    nodes.push(row("Expert hit rate", `${(100 * experts.hit_rate).toFixed(1)}%`));
  }
  return [...nodes, element("p", { class: "faint" }, reason)];
}

function renderDevice(device, stages, layers) {
  const sum = (field) => stages.reduce((total, stage) => total + stage[field], 0);
  const [used, hot, cold] = [sum("bytes"), sum("hot_experts"), sum("cold_experts")];
  const { node, budget, device_name: name } = stages[0]; // stages on one device share its budget
  const lost = stages.some((stage) => stage.alive === false);
  const notice = node === "local" ? "Failed." : "Lost. Start a worker for these layers.";
  return element(
    "div",
    { class: lost ? "device lost" : "device" },
    row(element("strong", {}, device), name),
    lost && element("p", {}, notice),
    renderLayers(stages, layers),
    gauge("Memory planned", `${bytes(used)} of ${bytes(budget)}`, used, budget),
    gauge("Experts", `${count(hot)} hot, ${count(cold)} cold`, hot, hot + cold, "experts"),
  );
}

function renderLayers(stages, layers) {
  const ranges = stages.map((stage) => stage.layers).filter(({ start, stop }) => start < stop);
  const cells = Array.from({ length: layers }, (_, layer) => {
    const held = ranges.some(({ start, stop }) => start <= layer && layer < stop);
    return element("div", held ? { class: "held" } : {});
  });
  const parts = [
    stages.some((stage) => stage.embedding) && "embedding",
    ...ranges.map(({ start, stop }) => (stop - start > 1 ? `${start}–${stop - 1}` : `${start}`)),
    stages.some((stage) => stage.head) && "head",
  ];
  return element(
    "div",
    { class: "gauge" },
    row("Layers", parts.filter(Boolean).join(", ")),
    element("div", { class: "layers" }, cells),
  );
}

function groupBy(stages, field) {
  const names = [...new Set(stages.map((stage) => stage[field]))];
  return names.map((name) => [name, stages.filter((stage) => stage[field] === name)]);
}
