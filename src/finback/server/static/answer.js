// One answer in the transcript: its thinking, its text and a line on how it ended.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { plural } from "./format.js";
import { Markdown } from "./markdown.js";

export class Answer {
  content = "";
  #limit;
  #cutOff = false;
  #tokens = null;
  #thought = new Text();
  #thinking = element(
    "details",
    { hidden: "" },
    element("summary", {}, "Thinking"),
    element("div", {}, this.#thought),
  );
  #text = new Markdown();
  #outcome = element("span", {}, "Waiting for the first token");
  #ending = element("p", { class: "ending" }, this.#outcome);
  node = element(
    "article",
    { class: "answer", "aria-busy": "true" },
    this.#thinking,
    this.#text.node,
    this.#ending,
  );

  /** `limit` is the most tokens that the request asked for, if it named any. */
  constructor(limit) {
    this.#limit = limit;
  }

  take(chunk) {
    const [choice] = chunk.choices;
    const { reasoning_content: reasoning, content } = choice?.delta ?? {};
    // The fold opens and closes by itself once each, and is otherwise the reader's.
    if (reasoning) {
      if (this.#thinking.hidden) this.#thinking.open = true;
      this.#thinking.hidden = false;
      this.#thought.appendData(reasoning);
    }
    if (content) {
      if (!this.content) this.#thinking.open = false;
      this.content += content;
      this.#text.append(content);
    }
    if (reasoning || content) this.#ending.hidden = true;
    this.#cutOff ||= choice?.finish_reason === "length";
    this.#tokens = chunk.usage?.completion_tokens ?? this.#tokens;
  }

  /** `failure` is the error that interrupted the answer, if one did. */
  async end({ stopped, failure }) {
    this.#outcome.classList.toggle("error", Boolean(failure));
    this.#outcome.textContent = stopped ? "Stopped" : (failure?.message ?? this.#length());
    if (this.content) this.#ending.append(copyButton("Copy answer", () => this.content));
    this.#ending.hidden = false;
    await this.#text.finish();
    this.node.ariaBusy = "false";
  }

  #length() {
    const length = plural(this.#tokens, "token");
    if (!this.#cutOff) return length;
    if (this.#tokens >= this.#limit) return `${length}, cut off at the length limit`;
    return `${length}, cut off by a full context or the server's own limit`;
  }
}
