// One answer in the transcript: its thinking, its text and a line on how it ended.

import { element, update } from "./dom.js";
import { plural } from "./format.js";
import { renderMarkdown } from "./markdown.js";

export class Answer {
  content = "";
  #reasoning = "";
  #cutOff = false;
  #tokens = null;
  #thought = element("div");
  #thinking = element("details", { hidden: "" }, element("summary", {}, "Thinking"), this.#thought);
  #text = element("div", { class: "markdown" });
  #ending = element("p", { class: "ending" }, "Waiting for the first token");
  node = element(
    "article",
    { class: "answer", "aria-busy": "true" },
    this.#thinking,
    this.#text,
    this.#ending,
  );

  take(chunk) {
    const [choice] = chunk.choices;
    this.#reasoning += choice?.delta.reasoning_content ?? "";
    this.content += choice?.delta.content ?? "";
    this.#cutOff ||= choice?.finish_reason === "length";
    this.#tokens = chunk.usage?.completion_tokens ?? this.#tokens;
  }

  draw() {
    // The fold opens and closes by itself once each, and is otherwise the reader's.
    if (this.#reasoning && this.#thinking.hidden) {
      this.#thinking.hidden = false;
      this.#thinking.open = true;
    }
    if (this.content.trim() && !this.#text.hasChildNodes()) this.#thinking.open = false;
    update(this.#thought, [new Text(this.#reasoning)]);
    update(this.#text, renderMarkdown(this.content));
    this.#ending.hidden = this.node.ariaBusy === "true" && Boolean(this.#reasoning || this.content);
  }

  /** `error` is what interrupted the answer, if anything did. */
  end(error) {
    this.node.ariaBusy = "false";
    this.draw();
    const stopped = error?.name === "AbortError";
    this.#ending.classList.toggle("error", Boolean(error) && !stopped);
    if (error) {
      this.#ending.textContent = stopped ? "Stopped" : error.message;
    } else {
      const cause = this.#cutOff ? ", cut off because the context is full" : "";
      this.#ending.textContent = plural(this.#tokens, "token") + cause;
    }
  }
}
