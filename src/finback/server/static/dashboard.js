// Reads the server's status every second, and shows its health, load, cache and placement.

import { hasKey, readStatus, setKey } from "./client.js";
import { byId, update } from "./dom.js";
import { bytes, count } from "./format.js";
import { gauge, row } from "./gauge.js";
import { renderPlacement } from "./placement.js";
import { RatePlot } from "./plot.js";

const EVERY_MS = 1000;
const HEALTH = {
  loading: "Loading",
  ok: "Ready",
  draining: "Shutting down",
  unavailable: "Unavailable",
  failed: "Failed",
  locked: "Needs a key",
  unreachable: "Unreachable",
};

export async function watchServer() {
  const [decode, prefill] = [new RatePlot("Decode"), new RatePlot("Prefill")];
  byId("plots").append(decode.node, prefill.node);
  for (;;) {
    try {
      const status = await readStatus();
      showHealth(status.health, status.cause, status.loading);
      const model = `${status.model}, context of ${count(status.ctx)} tokens`;
      byId("model").textContent = status.loading ? "" : model;
      decode.add(status.clock_s, status.engine.sampled_tokens);
      prefill.add(status.clock_s, status.engine.prefilled_tokens);
      update(byId("load"), renderLoad(status.engine));
      update(byId("cache"), renderCache(status.engine));
      update(byId("placement"), renderPlacement(status));
    } catch (error) {
      if (error.status === 401) {
        showHealth("locked", hasKey() ? "The server refused that key." : null);
        await askForKey();
        continue;
      }
      showHealth("unreachable", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
  }
}

function showHealth(health, cause, loading = null) {
  document.body.dataset.health = health;
  // These are live regions, which a screen reader would announce again after any write.
  update(byId("health"), [new Text(HEALTH[health])]);
  update(byId("cause"), [new Text(cause ?? "")]);
  byId("notice").hidden = !cause;
  const progress = byId("progress");
  progress.hidden = !loading;
  if (loading?.total) progress.value = loading.done / loading.total;
  else progress.removeAttribute("value"); // which makes the bar show only that work goes on
}

function share(label, used, all) {
  return gauge(label, `${count(used)} of ${count(all)}`, used, all);
}

function renderLoad(engine) {
  return [
    row("Sequences", `${count(engine.used_slots)} running, ${count(engine.waiting)} waiting`),
    share("Slots", engine.used_slots, engine.slots),
    share("Pages of KV cache", engine.used_pages, engine.pages),
    share("Drafts accepted", engine.accepted_tokens, engine.drafted_tokens),
  ];
}

function renderCache(engine) {
  const promptTokens = engine.cached_tokens + engine.prefilled_tokens;
  return [
    share("Prompt tokens reused", engine.cached_tokens, promptTokens),
    share("Pages kept", engine.cached_pages, engine.pages),
    row("In host memory", bytes(engine.cache_host_bytes)),
    row("On disk", bytes(engine.cache_disk_bytes)),
  ];
}

async function askForKey() {
  const form = byId("unlock");
  form.hidden = false;
  byId("key").focus();
  await new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve();
    };
  });
  setKey(byId("key").value.trim());
  form.reset();
  form.hidden = true;
  byId("message").focus();
}
