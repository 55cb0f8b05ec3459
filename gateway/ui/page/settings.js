// What the user has chosen, and the dialog that changes it. Each value is a field's text.

import { byId, html, say, setChildren } from "./dom.js";

const STORAGE_KEY = "dogear.settings";
const dialog = byId("settings");
const form = dialog.querySelector("form");

export const settings = {
  key: "",
  model: "",
  system: "",
  effort: "",
  temperature: "",
  maxTokens: "",
  ...JSON.parse(localStorage.getItem(STORAGE_KEY)),
};

export function offerModels(names) {
  const options = names.map((name) => html("option", { value: name }, name));
  setChildren(form.elements.model, options);
  form.elements.model.parentElement.hidden = names.length < 2;
}

export function openSettings(notice) {
  if (dialog.open) return;
  for (const [name, value] of Object.entries(settings)) form.elements[name].value = value;
  if (!form.elements.model.value) form.elements.model.selectedIndex = 0;
  say(byId("settings-notice"), notice);
  dialog.showModal();
}

export function startSettings(onChange) {
  offerModels([]);
  byId("show-settings").addEventListener("click", () => openSettings());
  byId("cancel-settings").addEventListener("click", () => dialog.close());
  form.addEventListener("submit", () => {
    for (const name of Object.keys(settings)) settings[name] = form.elements[name].value;
    settings.key = settings.key.trim();
    localStorage.setItem(STORAGE_KEY, JSON.stringify(settings));
    onChange();
  });
}
