// The blocks of Markdown that models write, as elements. Any prefix of a text renders too.

import { element } from "./dom.js";
import { renderInline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^:?-+:?$/;
const MAX_DEPTH = 12; // of quotes and lists, beyond which they stay text

// Each reader takes its block from `lines` at `at` and returns [element, next line], or null.
const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable];

export function renderMarkdown(text) {
  return renderBlocks(text.split(/\r?\n/), 0);
}

function renderBlocks(lines, depth) {
  const blocks = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) blocks.push(element("p", {}, renderInline(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const block = depth < MAX_DEPTH && readBlock(lines, at, depth);
    if (block) {
      endParagraph();
      blocks.push(block[0]);
      at = block[1];
    } else {
      if (lines[at].trim()) paragraph.push(lines[at].trim());
      else endParagraph();
      at += 1;
    }
  }
  endParagraph();
  return blocks;
}

function readBlock(lines, at, depth) {
  for (const read of READERS) {
    const block = read(lines, at, depth);
    if (block) return block;
  }
  return null;
}

function readCode(lines, at) {
  const [, indent, fence] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ *${fence}+\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length));
  return [element("pre", {}, element("code", {}, code.join("\n"))), end + 1];
}

function readHeading(lines, at) {
  const [, marks, title] = HEADING.exec(lines[at]) ?? [];
  if (!marks) return null;
  const level = Math.min(marks.length + 2, 6); // below the page's own headings
  return [element(`h${level}`, {}, renderInline(title)), at + 1];
}

function readRule(lines, at) {
  return RULE.test(lines[at]) ? [element("hr"), at + 1] : null;
}

function readQuote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const quoted = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, renderBlocks(quoted, depth + 1)), end];
}

function readList(lines, at, depth) {
  let item = ITEM.exec(lines[at]);
  if (!item) return null;
  const start = item[2];
  const list = start ? element("ol", { start }) : element("ul");
  while (item && Boolean(item[2]) === Boolean(start)) {
    const [marker, indent] = item;
    const end = skip(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    const blocks = renderBlocks([lines[at].slice(marker.length), ...rest], depth + 1);
    list.append(element("li", {}, blocks));
    at = end;
    item = ITEM.exec(lines[at] ?? "");
  }
  return [list, at];
}

function readTable(lines, at) {
  const isRow = (line) => line?.includes("|");
  if (!isRow(lines[at]) || !isRow(lines[at + 1])) return null;
  if (!cells(lines[at + 1]).every((cell) => TABLE_RULE.test(cell))) return null;
  const end = skip(lines, at + 2, isRow);
  const row = (line, tag) =>
    element("tr", {}, cells(line).map((cell) => element(tag, {}, renderInline(cell))));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", {}, row(lines[at], "th"), body), end];
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim());
}

/** The index of the first line from `at` on that does not belong. */
function skip(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at])) at += 1;
  return at;
}

function indentOf(line) {
  return line.length - line.trimStart().length;
}

function dedent(line, width) {
  return line.slice(Math.min(indentOf(line), width));
}
