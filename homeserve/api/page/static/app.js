// The page's entry point: it tracks the open chat, and wires each control to its action.

import { Composer } from "./composer.js";
import { announce, ask, byId, confirmed, copy, counted, toast } from "./dom.js";
import { newChat, question, titleFor } from "./format.js";
import { ruleInTheWay, showSession, showStorage } from "./notices.js";
import { Reply } from "./reply.js";
import { fitAboveKeyboard } from "./scrolling.js";
import { Session, keyIn } from "./session.js";
import { Sidebar } from "./sidebar.js";
import { Store } from "./store.js";
import { Thread } from "./thread.js";
import { exportChats, importChats, saveAsText } from "./transfer.js";

const OTHER_TAB_SILENCE_MS = 5000;

const session = new Session();
const sidebar = new Sidebar();
const composer = new Composer({ send, stop: () => replyIn(chat.id)?.stop() });
const thread = new Thread({ edit, retry, nameOf: (model) => (session.models.length > 1 ? model : "") });
const replies = new Set();
let person = null;
let store;
let chat = newChat();
let addressedId = null; // a chat's own id changes when it is saved as a copy
let otherTabTimer;

const replyIn = (id) => [...replies].find((reply) => reply.chat.id === id);
const inAddress = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

// Asking

function send(text, photos) {
  if (!store) return false; // an invitation's key is still being checked
  return answer(chat.messages.length, question(text, photos));
}

function edit(position, text) {
  const { photos } = chat.messages[position];
  if ((text || photos.length) && answer(position, question(text, photos))) composer.focus();
}

function retry() {
  const position = chat.messages.findLastIndex(({ role }) => role === "user");
  if (position >= 0 && answer(position, chat.messages[position])) composer.focus();
}

/** Replace the messages from `position` on with this question, and request a reply. */
function answer(position, asked) {
  if (replyIn(chat.id) || session.state === "locked") return false;
  if (ruleInTheWay(session)) {
    announce(ruleInTheWay(session));
    session.check(); // the hours may just have begun
    return false;
  }
  const reply = new Reply(chat, composer.model);
  if (position === 0 && (!chat.title || chat.title === titleFor(chat.messages[0].text))) chat.title = titleFor(asked.text);
  const replaced = chat.messages.splice(position, Infinity, asked);
  Object.assign(chat, { model: reply.model.name, updated_at: Date.now() });
  replies.add(reply);
  reply.addEventListener("end", () => afterReply(reply, position, replaced));
  reply.run(session, store, composer.think);
  thread.redraw(chat, position, reply);
  thread.followReply();
  showChrome();
  return true;
}

function afterReply(reply, position, replaced) {
  const { message, chat: its } = reply;
  replies.delete(reply);
  if (message.error) session.check();
  // If a retry failed with no text, restore the reply that it replaced.
  if (message.error && !message.text && replaced[0] === its.messages[position] && replaced[1]?.text) {
    its.messages.splice(position, Infinity, ...replaced);
    if (its === chat) thread.redraw(chat, position);
    toast(message.error);
  }
  showChrome();
}

// Showing

function show(opened) {
  clearTimeout(otherTabTimer);
  chat = opened;
  addressedId = inAddress("chat");
  thread.show(chat, replyIn(chat.id));
  showChrome();
}

/** Redraw everything around the messages: the title, the composer, the sidebar and the notices. */
function showChrome() {
  const begun = chat.messages.length > 0;
  const writing = Boolean(replyIn(chat.id));
  byId("title").textContent = chat.title || "New chat";
  byId("open-options").hidden = !begun;
  document.body.classList.toggle("writing", writing);
  composer.writing = writing;
  const draftName = `draft/${person}/${begun ? chat.id : "new"}`;
  if (draftName !== composer.draftName) composer.open(draftName, chat.model);
  sidebar.show(store.list(), chat.id);
  showStorage(store);
}

async function openFromAddress() {
  const id = inAddress("chat");
  if (id === chat.id) return;
  const found = id && (replyIn(id)?.chat ?? (await store.load(id)));
  if (id !== inAddress("chat")) return;
  show(found || newChat());
  if (!document.activeElement.closest("#chats")) composer.focus();
}

function startNewChat() {
  if (inAddress("chat")) history.pushState(null, "", location.pathname);
  sidebar.close();
  show(newChat());
  composer.focus();
}

function onStoreChange() {
  const leaving = inAddress("chat") !== addressedId;
  // Put a newly saved chat's id in the URL, unless that holds a key which could not be stored.
  if (store.has(chat.id) && chat.id !== addressedId && !leaving && !inAddress("key")) {
    history.replaceState(null, "", `#chat=${(addressedId = chat.id)}`);
  }
  showChrome();
}

async function onChangedElsewhere({ detail: { id, live, deleted } }) {
  if (deleted && replyIn(id)) {
    forget([id]);
    return store.remove([id]); // the running reply may have saved it again meanwhile
  }
  if (!store.has(id)) return forget([id]);
  if (id !== chat.id || replyIn(id)) return;
  const fresh = await store.load(id);
  if (!fresh || id !== chat.id || replyIn(id)) return;
  const changed = fresh.messages.findIndex((message, index) => JSON.stringify(message) !== JSON.stringify(chat.messages[index]));
  const last = fresh.messages.length - 1;
  chat = fresh;
  thread.redraw(chat, changed < 0 ? last : changed, live && "elsewhere");
  clearTimeout(otherTabTimer);
  if (live) otherTabTimer = setTimeout(() => replyIn(id) || thread.redraw(chat, last), OTHER_TAB_SILENCE_MS);
  showChrome();
}

function forget(ids) {
  for (const reply of ids.map(replyIn).filter(Boolean)) {
    reply.chat.deleted = true;
    reply.stop();
  }
  if (!ids.includes(chat.id)) return;
  if (inAddress("chat")) history.replaceState(null, "", location.pathname);
  show(newChat());
}

/** Update the page for the session. If the person has changed, switch to their own store of chats. */
function onSession() {
  composer.models = session.models;
  showSession(session);
  const name = session.person.replace(/^./u, (letter) => letter.toUpperCase());
  byId("greeting").textContent = name ? `Hello, ${name}` : "Hello";
  byId("person").textContent = byId("account-title").textContent = name ? `${name}’s chats` : "Your chats";
  if (person === session.person.toLowerCase()) return;
  person = session.person.toLowerCase(); // as the daemon compares the names of keys
  for (const reply of replies) reply.stop();
  replies.clear();
  store?.close();
  store = new Store(person);
  store.addEventListener("change", onStoreChange);
  store.addEventListener("elsewhere", onChangedElsewhere);
  chat = newChat();
  store.readList();
  openFromAddress();
}

// Dialogs

async function offerOptions() {
  const { id } = chat;
  byId("name").value = chat.title;
  const choice = await ask(byId("options"));
  if (id !== chat.id) return; // another tab has deleted it meanwhile
  if (choice === "text") saveAsText(chat);
  if (choice === "rename" && byId("name").value.trim()) {
    chat.title = byId("name").value.trim();
    store.save(chat, { from: chat.messages.length, live: Boolean(replyIn(id)) });
  }
  if (choice === "delete") remove([id], "Delete this chat?");
}

async function offerAccount() {
  for (const button of byId("account").querySelectorAll(".keyed")) button.hidden = !session.key;
  const choice = await ask(byId("account"));
  const ids = store.list().map(({ id }) => id);
  if (choice) sidebar.close();
  if (choice === "export") exportChats(store);
  if (choice === "import") byId("import-file").click();
  if (choice === "delete" && ids.length) remove(ids, `Delete ${counted(ids.length, "chat")}?`);
  if (choice === "link" && (await copy(new URL(`#key=${session.key}`, location).href))) {
    toast("Copied. Whoever has this link can chat in your name.");
  }
  if (choice === "forget" && (await confirmed("Sign out?", "You will need your link to come back. Your chats stay in this browser, hidden until then.", "Sign out"))) {
    history.replaceState(null, "", location.pathname);
    session.signOut();
  }
}

async function remove(ids, title) {
  if (!(await confirmed(title, "There is no copy on the server, so this cannot be undone.", "Delete"))) return;
  forget(ids);
  composer.focus();
  await store.remove(ids);
}

// Starting

function onAddress() {
  const key = keyIn(location.hash);
  if (key) session.accept(key);
  else if (store) openFromAddress();
  return key;
}

function dropKeyFromAddress() {
  if (keyIn(location.hash)) history.replaceState(null, "", location.pathname);
}

session.addEventListener("change", onSession);
session.addEventListener("accepted", dropKeyFromAddress);
session.addEventListener("refused", () => {
  dropKeyFromAddress();
  toast("That link does not work. It may have been revoked, or cut short.");
});
byId("locked").onsubmit = (event) => {
  event.preventDefault();
  const key = keyIn(byId("invitation").value);
  byId("invitation").value = "";
  if (key) session.accept(key);
  else toast("That is not an invitation. Paste the whole link.");
};
byId("new-chat").onclick = byId("new-chat-shortcut").onclick = startNewChat;
byId("open-options").onclick = offerOptions;
byId("open-account").onclick = offerAccount;
byId("export-unsaved").onclick = () => exportChats(store);
byId("import-file").onchange = async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  if (!file) return;
  await importChats(store, file);
  if (store.has(chat.id)) onChangedElsewhere({ detail: { id: chat.id } });
};
addEventListener("hashchange", onAddress);
fitAboveKeyboard();
if (!onAddress()) {
  onSession(); // stored chats need not wait for the server
  session.check();
}
