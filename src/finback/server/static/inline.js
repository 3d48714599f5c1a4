// Markdown within a paragraph: code, emphasis and links. Anything else, HTML too, stays text.

import { element } from "./dom.js";

// Spans are bounded, so that a text full of unclosed markers takes linear time.
const INNER = String.raw`\S(?:[^]{0,1000}?\S)??`;
const SPAN = new RegExp(
  [
    String.raw`\\(?<escaped>[\\\x60*_~[\]#|<>.!+-])`,
    String.raw`(?<!\x60)(?<ticks>\x60{1,3})(?!\x60)(?<code>[^]{1,1000}?)(?<!\x60)\k<ticks>(?!\x60)`,
    String.raw`!?\[(?<label>[^[\]\n]{1,500})\]\((?<url>(?:[^\s()]|\([^\s()]*\)){1,2000})\)`,
    String.raw`(?<bare>https?://[^\s<>()"]*[^\s<>()".,;:!?*'])`,
    String.raw`\*\*(?<strong>${INNER})\*\*(?!\*)`,
    String.raw`~~(?<struck>${INNER})~~`,
    String.raw`(?<![\w*])(?<mark>[*_])(?![*_])(?<emphasis>${INNER})(?<!\*)\k<mark>(?![\w*])`,
  ].join("|"),
  "g",
);
const SAFE_URL = /^(https?:\/\/|mailto:)/i;

/** Returns strings and elements. */
export function renderInline(text) {
  const nodes = [];
  let position = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(position, match.index), renderSpan(match));
    position = match.index + match[0].length;
  }
  return [...nodes, text.slice(position)];
}

function renderSpan(match) {
  const { escaped, code, label, url, bare, strong, struck, emphasis } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (strong) return element("strong", {}, renderInline(strong));
  if (struck) return element("del", {}, renderInline(struck));
  if (emphasis) return element("em", {}, renderInline(emphasis));
  if (bare) return link(bare, bare);
  // An image becomes a link too: fetching it would tell its server what the address spells.
  return SAFE_URL.test(url) ? link(url, renderInline(label)) : match[0];
}

function link(href, label) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
