// The models that the server has, and the one that replies.

import { get } from "./api.js";
import { byId } from "./dom.js";
import { notify } from "./notices.js";
import { offerModels, openSettings, settings } from "./settings.js";

const RETRY_MS = 2000;

let models = [];
let retry;

// Undefined until the server has listed one.
export const currentModel = () => models.find(({ id }) => id === settings.model) ?? models[0];

// Goes on trying while the server is away or loading.
export async function findModels() {
  clearTimeout(retry);
  try {
    models = (await get("v1/models")).data;
    notify("server");
    offerModels(models.map(({ id }) => id));
    byId("model").textContent = currentModel().id;
    document.body.classList.toggle("takes-images", currentModel().takes_images === true);
  } catch (error) {
    notify("server", error.message);
    if (error.status === 401)
      openSettings(settings.key ? "That key was refused." : "A key is needed.");
    else retry = setTimeout(findModels, RETRY_MS);
  }
}
