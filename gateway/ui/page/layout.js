// Places the nodes of GET /admin/tree. Each leaf has a row, and at a fork the branch that was used
// last goes straight on. A stretch grows with the root of its tokens, so short turns can still be
// told apart beside a long document.

const MIN_STRETCH = 13; // pixels, as are all lengths here
const MIN_SCALE = 0.4;
const MAX_SCALE = 12;

// Copies, each with `before`, `after`, and the `usedAt` of the latest checkpoint from it on.
function link(nodes) {
  const linked = nodes.map((node) => ({
    ...node,
    after: [],
    usedAt: node.checkpoint?.used_at ?? 0,
  }));
  for (const node of [...linked].reverse()) {
    node.before = linked[node.parent];
    if (!node.before) continue;
    node.before.after.push(node);
    node.before.usedAt = Math.max(node.before.usedAt, node.usedAt);
  }
  return linked;
}

const latestFirst = (nodes) => nodes.sort((a, b) => b.usedAt - a.usedAt || b.tokens - a.tokens);

// Returns them in reading order, each with its `row`.
function assignRows(starts) {
  const ordered = [];
  let row = 0;
  const visit = (node) => {
    ordered.push(Object.assign(node, { row }));
    if (node.after.length === 0) row++;
    latestFirst(node.after).forEach(visit);
  };
  latestFirst(starts).forEach(visit);
  return ordered;
}

// Gives each its `x`, within `width` unless the tree is too deep for that.
function assignColumns(ordered, width) {
  for (const node of ordered) {
    const { before } = node;
    node.depth = before ? before.depth + 1 : 0;
    node.reach = before ? before.reach + Math.sqrt(node.tokens - before.tokens) : 0;
  }
  const fits = ordered
    .filter(({ before }) => before)
    .map((node) => (width - node.depth * MIN_STRETCH) / node.reach);
  const scale = Math.max(MIN_SCALE, Math.min(MAX_SCALE, ...fits));
  for (const node of ordered) node.x = node.depth * MIN_STRETCH + node.reach * scale;
}

export function layOut(nodes, width) {
  const ordered = assignRows(link(nodes).filter(({ before }) => !before));
  assignColumns(ordered, width);
  return ordered;
}
