// The conversation: sends what the user types, and streams each answer into the transcript.
// The model is sent exactly the questions that the transcript shows.

import { Answer } from "./answer.js";
import { streamChat } from "./client.js";
import { byId, element } from "./dom.js";
import { requestFields } from "./settings.js";
import { Transcript } from "./transcript.js";

const DOUBLE_TAP_MS = 400;

export class Chat {
  #messages = [];
  #running = null; // the AbortController of the answer under way
  #transcript = new Transcript();
  #input = byId("message");

  constructor() {
    const form = byId("composer");
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#running && this.#input.value.trim()) this.#ask(this.#input.value);
      this.#input.focus();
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
      this.#transcript.clear();
    });
    this.#guard(form.querySelector(".buttons"));
  }

  /** Keeps the focus in the box, and drops a double click's second half. */
  #guard(buttons) {
    // A phone would fold its keyboard away, which moves the button from under the finger.
    buttons.addEventListener("mousedown", (event) => event.preventDefault());
    let tappedAt = -Infinity;
    // Send and Stop take each other's place, so that the second click would undo the first.
    const filter = (event) => {
      this.#input.focus();
      // Not every phone counts taps in `detail`.
      if (event.detail > 1 || event.timeStamp - tappedAt < DOUBLE_TAP_MS) {
        event.preventDefault();
        event.stopPropagation();
      }
      if (event.pointerType !== "mouse" && event.detail) tappedAt = event.timeStamp;
    };
    buttons.addEventListener("click", filter, { capture: true });
  }

  async #ask(content) {
    const messages = this.#messages; // a new chat replaces the field, and must not get this turn
    messages.push({ role: "user", content });
    const fields = requestFields(messages);
    const question = element("article", { class: "question" }, content);
    const answer = new Answer(fields.max_tokens);
    this.#input.value = "";
    this.#transcript.add(question, answer.node);

    const running = new AbortController();
    this.#setRunning(running);
    let failure = null;
    try {
      for await (const chunk of streamChat(fields, running.signal)) answer.take(chunk);
    } catch (error) {
      if (!running.signal.aborted) failure = error;
    }
    this.#setRunning(null);

    if (answer.content) {
      messages.push({ role: "assistant", content: answer.content });
    } else if (failure) {
      // The question goes back to the box, to be changed or sent again.
      messages.pop();
      question.remove();
      this.#input.value = [content, this.#input.value].filter(Boolean).join("\n");
    }
    await answer.end({ stopped: running.signal.aborted, failure });
    this.#transcript.release(answer.node);
  }

  #setRunning(controller) {
    this.#running = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
  }
}
