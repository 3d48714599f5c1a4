// Shows a growing text as Markdown, which the server parses.
//
// New text shows at once as it is, and is parsed a moment later. Settled blocks are never sent
// again, and a long open block only once it has grown by a fraction, so the work stays linear.

import { parseMarkdown } from "./client.js";
import { copyButton } from "./copy.js";
import { element, mathElement, update } from "./dom.js";

const PAUSE_MS = 500;
const SHORT_BLOCK = 2000; // characters that are parsed again after any growth
const GROWTH = 1 / 8;
const HOLDS_TEXT = "ul, ol, li, blockquote, p, .code, pre, pre > code";
const CLOSING_FENCE = /\n\s*(```+|~~~+)$/;

export class Markdown {
  node = element("div", { class: "markdown" });
  #open = element("div"); // the blocks that more text may change
  #source = ""; // their text
  #parsed = ""; // the part of it that they show
  #tried = 0; // the length of the part that was last sent
  #tail = new Text(); // the rest
  #loose = element("p", {}, this.#tail); // holds the tail where no block can
  #parsing = null;
  #pause = null;

  constructor() {
    this.node.append(this.#open, this.#loose);
  }

  append(text) {
    this.#source += text;
    this.#tail.appendData(text);
    this.#parseIfDue();
  }

  /** Parses what is left. Text that the server cannot parse stays as it is. */
  async finish() {
    await this.#parsing;
    clearTimeout(this.#pause);
    if (this.#source !== this.#parsed) await this.#parse();
    if (!this.#tail.data.trim()) this.#tail.remove();
    this.#loose.hidden = !this.#loose.hasChildNodes();
  }

  #parseIfDue() {
    const grown = this.#source.length - this.#tried;
    if (this.#parsing || grown <= Math.max(0, (this.#tried - SHORT_BLOCK) * GROWTH)) return;
    this.#parsing = this.#parse().then(() => {
      this.#pause = setTimeout(() => {
        this.#parsing = null;
        this.#parseIfDue();
      }, PAUSE_MS);
    });
  }

  async #parse() {
    const text = this.#source;
    this.#tried = text.length;
    const rendering = await parseMarkdown(text).catch(() => null);
    if (!rendering) return;

    this.#tail.remove();
    update(this.#open, rendering.blocks.map((block) => build(block)));
    this.#open.before(...[...this.#open.childNodes].slice(0, rendering.settled_blocks));
    const settled = lengthOfLines(text, rendering.settled_lines);
    this.#source = this.#source.slice(settled);
    this.#parsed = text.slice(settled);
    this.#tried = this.#parsed.length;
    this.#placeTail();
  }

  #placeTail() {
    const shown = this.#parsed.trimEnd();
    const rest = this.#source.slice(shown.length); // space at the end is in no block
    let host = this.#open;
    while (host.lastChild?.matches?.(HOLDS_TEXT)) host = host.lastChild;
    const closed = host === this.#open || CLOSING_FENCE.test(shown);
    this.#tail.data = closed ? rest.replace(/^\n+/, "") : rest;
    this.#loose.hidden = !closed;
    (closed ? this.#loose : host).append(this.#tail);
  }
}

function build(node, inMath = false) {
  if (typeof node === "string") return new Text(node);
  const isMath = inMath || node.tag === "math";
  const children = node.children.map((child) => build(child, isMath));
  const built = (isMath ? mathElement : element)(node.tag, node.attributes, children);
  if (node.tag !== "pre") return built;
  return element("div", { class: "code" }, copyButton("Copy code", () => built.textContent), built);
}

function lengthOfLines(text, count) {
  const ends = /\r\n?|\n/g;
  for (let line = 0; line < count; line += 1) ends.exec(text);
  return ends.lastIndex;
}
