// Markdown's blocks, for text that may stop anywhere. Each kind has a function that looks at the
// lines from `start` on, and if they begin such a block returns its end and a way to draw it.

import { html } from "./dom.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 12; // of lists and quotes; deeper marks stay text
const MAX_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?!`)|~{3,}(?!~))([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(indentOf(line), width));
const isBlank = (line) => line.trim() === "";
const opensBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

function endOfRun(lines, from, belongs) {
  while (from < lines.length && belongs(lines[from], from)) from++;
  return from;
}

function copyButton(text) {
  const onclick = async ({ target }) => {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
  };
  return isSecureContext && html("button", { class: "quiet", onclick }, "Copy");
}

function fence(lines, start) {
  const [, indent, marks, language] = FENCE.exec(lines[start]) ?? [];
  if (!marks) return;
  const closes = (line) => line.trim().startsWith(marks) && /^[`~]+$/.test(line.trim());
  const end = endOfRun(lines, start + 1, (line) => !closes(line));
  const draw = () => {
    const code = lines
      .slice(start + 1, end)
      .map((line) => dedent(line, indent.length))
      .join("\n");
    const caption = html("figcaption", {}, html("span", {}, language.trim()), copyButton(code));
    return html("figure", {}, caption, html("pre", { tabindex: 0 }, html("code", {}, code)));
  };
  return { end: end + 1, draw };
}

// They rank below the page's own.
function heading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]) ?? [];
  const draw = () => html(`h${Math.min(marks.length + 2, 6)}`, {}, renderInline(text.trim()));
  return marks && { end: start + 1, draw };
}

function rule(lines, start) {
  return RULE.test(lines[start]) && { end: start + 1, draw: () => html("hr") };
}

function quote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  const inside = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && { end, draw: () => html("blockquote", {}, drawAll(inside(), depth + 1)) };
}

function list(lines, start, depth) {
  const [, indent, number] = ITEM.exec(lines[start]) ?? [];
  if (indent === undefined) return;
  const isInside = (line) => isBlank(line) || indentOf(line) > indent.length + 1;
  const items = [];
  let end = start;
  for (let match; (match = ITEM.exec(lines[end] ?? "")) && !match[2] === !number; ) {
    const [first, width] = [end, match[0].length];
    end = endOfRun(lines, first + 1, isInside);
    const rest = lines.slice(first + 1, end).map((line) => dedent(line, width));
    items.push([lines[first].slice(width)].concat(rest));
  }
  const drawItem = (item) => html("li", {}, drawAll(item, depth + 1));
  return { end, draw: () => html(number ? "ol" : "ul", { start: number }, items.map(drawItem)) };
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function opensTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const rulers = cellsOf(lines[start + 1]);
  return rulers.length <= MAX_COLUMNS && rulers.every((ruler) => /^:?-+:?$/.test(ruler));
}

function table(lines, start) {
  if (!opensTable(lines, start)) return;
  const end = endOfRun(lines, start + 2, (line) => line.includes("|"));
  const alignments = cellsOf(lines[start + 1]).map((ruler) => {
    if (!ruler.endsWith(":")) return "start";
    return ruler.startsWith(":") ? "center" : "end";
  });
  const drawRow = (tag, line) => {
    const drawCell = (cell, i) =>
      html(tag, { style: { textAlign: alignments[i] } }, renderInline(cell));
    return html("tr", {}, cellsOf(line).map(drawCell));
  };
  const draw = () => {
    const body = lines.slice(start + 2, end).map((line) => drawRow("td", line));
    const parts = [html("thead", {}, drawRow("th", lines[start])), html("tbody", {}, body)];
    return html("table", { tabindex: 0 }, parts);
  };
  return { end, draw };
}

function paragraph(lines, start) {
  const goesOn = (line, at) => !isBlank(line) && !opensBlock(line) && !opensTable(lines, at);
  const end = endOfRun(lines, start + 1, goesOn);
  const draw = () =>
    html("p", { dir: "auto" }, renderInline(lines.slice(start, end).join("\n").trim()));
  return { end, draw };
}

function* blocksOf(lines, depth) {
  const kinds = [
    fence,
    heading,
    rule,
    ...(depth < MAX_DEPTH ? [quote, list] : []),
    table,
    paragraph,
  ];
  for (let start = 0; (start = endOfRun(lines, start, isBlank)) < lines.length; ) {
    let block;
    for (const kind of kinds) block ||= kind(lines, start, depth);
    yield { source: lines.slice(start, block.end).join("\n"), draw: block.draw };
    start = block.end;
  }
}

const drawAll = (lines, depth) => Array.from(blocksOf(lines, depth), ({ draw }) => draw());

const sources = new WeakMap(); // of the blocks that are shown

// Blocks that have not changed stay, so a selection survives while the text grows.
export function showMarkdown(element, text) {
  let shown = element.firstChild;
  for (const { source, draw } of blocksOf(text.split(/\r?\n/), 0)) {
    if (shown && sources.get(shown) === source) {
      shown = shown.nextSibling;
    } else {
      sources.set(element.insertBefore(draw(), shown), source);
    }
  }
  for (let next; shown; shown = next) {
    next = shown.nextSibling;
    shown.remove();
  }
}
