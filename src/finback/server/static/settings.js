// The chat's settings. One that is left empty is not sent, so the server's default holds.

import { byId } from "./dom.js";

export function watchSettings() {
  const [panel, button, think] = [byId("settings"), byId("unfold"), byId("think")];
  const show = (shown) => {
    panel.hidden = !shown;
    button.ariaExpanded = String(shown);
  };
  button.addEventListener("click", () => show(panel.hidden));
  // The browser cannot point at a wrong value that is folded away.
  panel.addEventListener("invalid", () => show(true), { capture: true });
  think.addEventListener("change", () => (byId("effort").disabled = !think.checked));
}

/** Returns the fields of a request that continues `messages`. */
export function requestFields(messages) {
  const [system, think] = [byId("system").value.trim(), byId("think").checked];
  return {
    model: "finback",
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    thinking: { type: think ? "enabled" : "disabled" },
    reasoning_effort: (think && byId("effort").value) || undefined,
    temperature: number("temperature"),
    max_tokens: number("limit"),
  };
}

function number(id) {
  return byId(id).value ? byId(id).valueAsNumber : undefined;
}
