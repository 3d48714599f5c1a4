// The list of questions and answers, which keeps its end in view until the reader scrolls up.

import { byId } from "./dom.js";

const AT_END_WITHIN_PX = 4;

export class Transcript {
  #view = byId("transcript");
  #following = true;
  #top = 0;
  #sizes = new ResizeObserver(() => this.#follow());

  constructor() {
    const view = this.#view;
    this.#sizes.observe(view); // which a phone's keyboard shrinks
    view.addEventListener("scroll", () => {
      const below = view.scrollHeight - view.scrollTop - view.clientHeight;
      if (below < AT_END_WITHIN_PX) this.#following = true;
      else if (view.scrollTop < this.#top) this.#following = false;
      this.#top = view.scrollTop;
    });
  }

  /** Adds a turn, and follows its answer until `release`. */
  add(question, answer) {
    this.#view.append(question, answer);
    this.#following = true;
    this.#sizes.observe(answer);
    this.#view.parentElement.scrollIntoView(); // on a phone, the dashboard may be in its place
  }

  release(answer) {
    this.#sizes.unobserve(answer);
    this.#follow();
  }

  clear() {
    this.#view.replaceChildren();
  }

  #follow() {
    if (!this.#following) return;
    this.#view.scrollTop = this.#view.scrollHeight;
    this.#top = this.#view.scrollTop;
  }
}
