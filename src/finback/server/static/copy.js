// A button that copies a text.

import { element } from "./dom.js";

const CONFIRM_MS = 1500;

export function copyButton(label, readText) {
  const button = element("button", { type: "button", class: "copy", "aria-label": label }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(readText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), CONFIRM_MS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page from another machine has no `clipboard` without TLS.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return copied;
  }
}
