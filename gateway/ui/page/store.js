// Conversations in IndexedDB. Each message is a record of its own, so two tabs that write to one
// conversation only add branches to it. A failure is shown, and the chat goes on without storage.

import { notify } from "./notices.js";

const STORES = ["conversations", "messages"];

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("dogear", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
  };
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// `act` is given the two stores, and may return a request, whose result this then has.
async function transact(mode, act) {
  try {
    const transaction = (await database).transaction(STORES, mode);
    const request = act(...STORES.map((name) => transaction.objectStore(name)));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request?.result;
  } catch (error) {
    notify("storage", `This browser cannot keep conversations: ${error.message || error.name}`);
  }
}

const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

// The latest first.
export async function listSummaries() {
  const summaries = await transact("readonly", (conversations) => conversations.getAll());
  return (summaries ?? []).sort((a, b) => b.updated - a.updated);
}

export const loadSummary = (id) => transact("readonly", (conversations) => conversations.get(id));

export const loadMessages = (id) =>
  transact("readonly", (_, messages) => messages.getAll(messagesOf(id)));

export const save = (summary, message) =>
  transact("readwrite", (conversations, messages) => {
    conversations.put(summary);
    if (message) messages.put(message);
  });

export const remove = (id) =>
  transact("readwrite", (conversations, messages) => {
    conversations.delete(id);
    messages.delete(messagesOf(id));
  });
