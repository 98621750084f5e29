// The list of chats, the open one, and the box to write in.

import { takeImages } from "./attachments.js";
import { button, byId, element, submitOnEnter } from "./dom.js";
import { writeReply } from "./reply.js";
import { chooseModel, chosenModel, readSettings, showSettings } from "./settings.js";
import { chats, load, newChat, remove, save } from "./store.js";
import { TurnView } from "./turn.js";

const DRAW_MILLISECONDS = 50;
const SAVE_MILLISECONDS = 1000;
const TITLE_LENGTH = 60;

const log = byId("messages");
const prompt = byId("prompt");
const writing = new Map(); // by chat, the AbortController of the reply being written
let chat; // the open one
let lastView;

const newestFirst = () => [...chats.values()].sort((a, b) => b.updated - a.updated);

function throttled(milliseconds, work) {
  let timer;
  return () => {
    timer ??= setTimeout(() => {
      timer = undefined;
      work();
    }, milliseconds);
  };
}

function showList() {
  byId("chats").replaceChildren(...newestFirst().map((listed) => {
    const title = listed.turns[0].question.trim().slice(0, TITLE_LENGTH);
    const link = Object.assign(button(title, () => open(listed)), { title, ariaCurrent: listed.id === chat.id });
    const cross = button("×", () => confirm(`Delete “${title}”?`) && discard(listed));
    cross.ariaLabel = `Delete ${title}`;
    return element("li", {}, link, cross);
  }));
}

function showLastTurn() {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  const busy = writing.has(chat);
  lastView?.draw(busy);
  byId("stop").hidden = !busy;
  byId("send").hidden = busy;
  if (following) log.scrollTop = log.scrollHeight;
}

function showChat() {
  const views = chat.turns.map((turn, index) => new TurnView(turn, (question) => ask(question, turn.images, index)));
  for (const view of views) view.draw(false);
  lastView = views.at(-1);
  log.replaceChildren(...views.map((view) => view.node));
  log.scrollTop = log.scrollHeight;
  history.replaceState(null, "", chat.turns.length ? `#${chat.id}` : location.pathname);
  showLastTurn();
  showList();
}

function open(opened) {
  chat = opened;
  chooseModel(chat.model);
  showSettings(chat.settings);
  showChat();
}

const openNew = () => open(newChat(chosenModel(), readSettings()));

function discard(unwanted) {
  writing.get(unwanted)?.abort();
  remove(unwanted);
  if (unwanted === chat) openNew();
  else showList();
}

// Asks `question` as turn number `index`.
async function ask(question, images, index) {
  if (!byId("composer").reportValidity()) return;
  // Going back past later turns starts a branch, so that they are not lost.
  if (index < chat.turns.length - 1 || writing.has(chat)) {
    chat = newChat(chat.model, chat.settings, structuredClone(chat.turns.slice(0, index)));
  }
  const asked = Object.assign(chat, { model: chosenModel(), settings: readSettings(), updated: Date.now() });
  const replaced = asked.turns[index];
  const turn = { question, images, reasoning: "", answer: "", note: "Interrupted.", failed: false };
  asked.turns[index] = turn;
  const controller = new AbortController();
  writing.set(asked, controller);
  save(asked);
  showChat();

  const keep = () => chats.has(asked.id) && save(asked);
  const keepSoon = throttled(SAVE_MILLISECONDS, () => writing.has(asked) && keep());
  const drawSoon = throttled(DRAW_MILLISECONDS, () => asked === chat && showLastTurn());
  await writeReply(asked, controller.signal, () => {
    drawSoon();
    keepSoon();
  });
  if (replaced?.question === question && !turn.answer && !turn.reasoning) {
    Object.assign(turn, { reasoning: replaced.reasoning, answer: replaced.answer });
  }
  writing.delete(asked);
  await keep();
  if (asked === chat) showLastTurn();
}

function keepSettings({ target }) {
  if (target === prompt || !chats.has(chat.id)) return;
  save(Object.assign(chat, { model: chosenModel(), settings: readSettings() }));
}

function followOtherTab(id) {
  if (id !== chat.id || writing.has(chat)) showList();
  else if (chats.has(id)) open(chats.get(id));
  else openNew();
}

submitOnEnter(prompt);
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (writing.has(chat) || !prompt.value.trim()) return;
  ask(prompt.value, takeImages(), chat.turns.length);
  prompt.value = "";
});
byId("composer").addEventListener("change", keepSettings);
byId("model").addEventListener("change", keepSettings);
byId("stop").addEventListener("click", () => writing.get(chat)?.abort());
byId("new-chat").addEventListener("click", () => {
  openNew();
  prompt.focus();
});

await load(followOtherTab);
const [latest] = newestFirst();
open(chats.get(location.hash.slice(1)) ?? newChat(latest?.model, latest?.settings ?? {}));
document.body.inert = false;
prompt.focus();
