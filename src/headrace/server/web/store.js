// The chats that this browser keeps, in IndexedDB.
//
// A chat is { version, id, updated, model, settings, turns }, and a turn is
// { question, images, reasoning, answer, note, failed }, where `images` may be missing.

import { byId } from "./dom.js";

const VERSION = 1;
const database = idbKeyval.createStore("headrace", "chats");
const tabs = new BroadcastChannel("headrace");

export const chats = new Map(); // by id

export function newChat(model, settings, turns = []) {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { version: VERSION, id, updated: Date.now(), model, settings, turns };
}

async function reporting(work) {
  try {
    await work();
    byId("storage-problem").hidden = true;
  } catch (error) {
    const textContent = `This browser is not keeping your chats (${error?.name}). They end with the tab.`;
    Object.assign(byId("storage-problem"), { textContent, hidden: false });
  }
}

export function save(chat) {
  chats.set(chat.id, chat);
  return reporting(async () => {
    await idbKeyval.set(chat.id, chat, database);
    tabs.postMessage({ id: chat.id, chat });
  });
}

export function remove({ id }) {
  chats.delete(id);
  return reporting(async () => {
    await idbKeyval.del(id, database);
    tabs.postMessage({ id });
  });
}

// `changed(id)` is called when another tab saves or removes a chat, which this one would otherwise overwrite.
export function load(changed) {
  tabs.onmessage = ({ data: { id, chat } }) => {
    if (chat) chats.set(id, chat);
    else chats.delete(id);
    changed(id);
  };
  return reporting(async () => {
    for (const chat of await idbKeyval.values(database)) {
      if (chat.version === VERSION) chats.set(chat.id, chat);
    }
  });
}
