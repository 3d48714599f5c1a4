// The conversation: sends what the user types, and streams each answer into the transcript.

import { Answer } from "./answer.js";
import { streamChat } from "./client.js";
import { byId, element } from "./dom.js";

const FOLLOW_WITHIN_PX = 40;

export class Chat {
  #messages = [];
  #running = null; // the AbortController of the answer under way
  #transcript = byId("transcript");
  #input = byId("message");

  constructor() {
    const form = byId("composer");
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#running && this.#input.value.trim()) this.#ask(this.#input.value);
    });
    this.#input.addEventListener("keydown", (event) => {
      // With an input method, Enter picks a candidate.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    byId("stop").addEventListener("click", () => this.#running?.abort());
    byId("clear").addEventListener("click", () => {
      this.#running?.abort();
      this.#messages = [];
      this.#transcript.replaceChildren();
    });
  }

  async #ask(content) {
    const messages = this.#messages; // a new chat replaces the field, and must not get this turn
    const question = { role: "user", content };
    const answer = new Answer();
    this.#input.value = "";
    this.#transcript.append(element("article", { class: "question" }, content), answer.node);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;
    this.#setRunning(new AbortController());
    const error = await this.#stream([...messages, question], answer).catch((cause) => cause);
    this.#following(() => answer.end(error));
    this.#setRunning(null);
    if (answer.content) messages.push(question, { role: "assistant", content: answer.content });
    else if (error && messages === this.#messages) this.#input.value ||= content; // to try again
  }

  async #stream(messages, answer) {
    const fields = {
      model: "finback",
      messages,
      temperature: byId("temperature").valueAsNumber,
      thinking: { type: byId("think").checked ? "enabled" : "disabled" },
    };
    let frame = null; // tokens can come faster than the screen redraws
    for await (const chunk of streamChat(fields, this.#running.signal)) {
      answer.take(chunk);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        this.#following(() => answer.draw());
      });
    }
  }

  /** Keeps the end in view across `change`, unless the reader has scrolled away from it. */
  #following(change) {
    const view = this.#transcript;
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < FOLLOW_WITHIN_PX;
    change();
    if (atEnd) view.scrollTop = view.scrollHeight;
  }

  #setRunning(controller) {
    this.#running = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
  }
}
