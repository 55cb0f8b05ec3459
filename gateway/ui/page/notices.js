// Troubles that concern the whole page, one for each topic.

import { byId, html, setChildren } from "./dom.js";

const notices = new Map();

// With no text, the topic's notice goes.
export function notify(topic, text) {
  if (notices.get(topic) === text) return;
  if (text) notices.set(topic, text);
  else notices.delete(topic);
  const paragraphs = [...notices.values()].map((each) => html("p", { class: "notice" }, each));
  setChildren(byId("notices"), paragraphs);
}
