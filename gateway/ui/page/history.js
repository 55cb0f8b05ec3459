// The list of conversations, which on a narrow screen is a drawer.

import { byId, html, keepingFocus, setChildren } from "./dom.js";
import { listSummaries } from "./store.js";

const list = byId("conversations");
const toggle = byId("show-history");

function openDrawer(isOpen) {
  toggle.ariaExpanded = isOpen;
  byId("history").classList.toggle("open", isOpen);
}

export async function showHistory(currentId, onRemove) {
  const items = (await listSummaries()).map(({ id, title }) => {
    const current = id === currentId && "page";
    const link = html("a", { href: `#chat/${id}`, "aria-current": current, "data-key": id }, title);
    const onclick = () => confirm(`Delete "${title}"?`) && onRemove(id);
    const label = `Delete ${title}`;
    return html(
      "li",
      {},
      link,
      html("button", { class: "quiet", "aria-label": label, "data-key": label, onclick }, "×"),
    );
  });
  keepingFocus(list, () => setChildren(list, items));
}

export function startHistory() {
  toggle.addEventListener("click", () => openDrawer(toggle.ariaExpanded !== "true"));
  document.addEventListener("click", ({ target }) => {
    if (target.closest("a, main")) openDrawer(false);
  });
  document.addEventListener("keydown", ({ key }) => key === "Escape" && openDrawer(false));
}
