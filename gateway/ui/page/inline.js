// Markdown within a paragraph. HTML stays text, an image is only a link to it, and a link needs a
// harmless scheme. The time taken grows in step with the text, whatever that is.

import { html } from "./dom.js";

const MAX_DEPTH = 8;
const SCHEMES = /^(https?:\/\/|mailto:)/i;
const TAGS = { "*": "em", _: "em", "**": "strong", __: "strong", "~~": "del" };

const TOKENS = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?<code>[^`][^]{0,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]{0,200}")?\)/,
    /<(?<enclosed>https?:\/\/[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/[^\s<>`]*[\w\/=#-])/,
    /(?<marks>\*+|_+|~~)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

// The title shows where a label really leads.
function link(target, label) {
  const attributes = { href: target, title: target, target: "_blank", rel: "noopener noreferrer" };
  return html("a", attributes, label);
}

function renderToken({ 0: source, groups }, isInLink) {
  const { escaped, code, label, target, enclosed, bare } = groups;
  if (escaped) return escaped;
  if (code) return html("code", {}, code);
  const address = target ?? enclosed ?? bare;
  if (isInLink || !SCHEMES.test(address)) return source;
  return link(address, label ? renderInline(label, true) : address);
}

// The emphases that have been opened, each with the nodes that have come since.
class Spans {
  #open = [{ mark: "", nodes: [] }];

  append(node) {
    const { nodes } = this.#open.at(-1);
    const joins = typeof node === "string" && typeof nodes.at(-1) === "string";
    nodes.push(joins ? nodes.pop() + node : node);
  }

  // Those from `depth` on were never closed, so their marks were only text.
  flatten(depth) {
    while (this.#open.length > depth) {
      const { mark, nodes } = this.#open.pop();
      for (const node of [mark, ...nodes]) this.append(node);
    }
    return this.#open.at(-1).nodes;
  }

  // Each of these two returns the marks that it has not used.
  close(marks) {
    for (;;) {
      const depth = this.#open.findLastIndex(({ mark }) => mark && marks.startsWith(mark));
      if (depth < 0) return marks;
      this.flatten(depth + 1);
      const { mark, nodes } = this.#open.pop();
      this.append(html(TAGS[mark], {}, nodes));
      marks = marks.slice(mark.length);
    }
  }

  open(marks) {
    for (; marks && marks.length <= 3 && this.#open.length < MAX_DEPTH; marks = marks.slice(2))
      this.#open.push({ mark: marks.slice(0, 2), nodes: [] });
    return marks;
  }
}

function takeMarks(spans, marks, before = " ", after = " ") {
  const isInWord = (neighbour) => marks.startsWith("_") && /[\p{L}\p{N}]/u.test(neighbour);
  if (/\S/.test(before) && !isInWord(after)) marks = spans.close(marks);
  if (/\S/.test(after) && !isInWord(before)) marks = spans.open(marks);
  spans.append(marks);
}

export function renderInline(text, isInLink = false) {
  const spans = new Spans();
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    spans.append(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (match.groups.marks) takeMarks(spans, match[0], text[match.index - 1], text[end]);
    else spans.append(renderToken(match, isInLink));
  }
  spans.append(text.slice(end));
  return spans.flatten(1);
}
