// One person's chats, in IndexedDB: a record for each chat, and one for each message, so that saving a reply
// does not write the whole chat again. What cannot be saved stays in memory, and `trouble` says why.

import { VERSION, newId } from "./format.js";

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

function openDatabase() {
  const request = indexedDB.open("homeserve", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: ["person", "id"] });
    request.result.createObjectStore("messages"); // by [person, chat's id, position]
  };
  return resultOf(request);
}

/** Fires "change" when the list or `trouble` changes, and "elsewhere" with a chat's id when another tab writes it. */
export class Store extends EventTarget {
  /** Why saving fails: "full", "blocked", "newer" (a later version made the database), or "" if it works. */
  trouble = "";
  #person;
  #database;
  #summaries = new Map();
  /** The chats that could not be saved, by id. Each is written in full by the next save that works. */
  #unsaved = new Map();
  #writes = Promise.resolve();
  #otherTabs;

  constructor(person) {
    super();
    this.#person = person;
    this.#otherTabs = new BroadcastChannel(`homeserve/${this.#person}`);
    this.#otherTabs.onmessage = async ({ data }) => {
      await this.readList();
      this.dispatchEvent(new CustomEvent("elsewhere", { detail: data }));
    };
  }

  close() {
    this.#otherTabs.onmessage = null;
  }

  /** The chats' summaries, the latest first. */
  list() {
    const all = new Map([...this.#summaries, ...this.#unsaved]);
    return [...all.values()].sort((a, b) => b.updated_at - a.updated_at);
  }

  has(id) {
    return this.#summaries.has(id) || this.#unsaved.has(id);
  }

  async readList() {
    const mine = IDBKeyRange.bound([this.#person], [this.#person, []]);
    const found = await this.#attempt("readonly", (chats) => resultOf(chats.getAll(mine)));
    if (found) this.#summaries = new Map(found.map((summary) => [summary.id, summary]));
    this.dispatchEvent(new Event("change"));
  }

  async load(id) {
    await this.#writes;
    if (this.#unsaved.has(id)) return this.#unsaved.get(id);
    return this.#attempt("readonly", async (chats, messages) => {
      const summary = await resultOf(chats.get([this.#person, id]));
      return summary && { ...summary, messages: await resultOf(messages.getAll(this.#messagesOf(id))) };
    });
  }

  async loadAll() {
    await this.#writes;
    return (await Promise.all(this.list().map(({ id }) => this.load(id)))).filter(Boolean);
  }

  /** Write the chat, with its messages from position `from` on. `live` tells other tabs that more is coming. */
  save(chat, { from = 0, live = false } = {}) {
    return this.#inTurn(async () => {
      if (chat.deleted) return;
      const saved = await this.#write(chat, this.#unsaved.has(chat.id) ? 0 : from, live);
      if (saved && !live) await this.#saveTheRest();
    });
  }

  remove(ids) {
    return this.#inTurn(async () => {
      await this.#attempt("readwrite", (chats, messages) => {
        for (const id of ids) {
          chats.delete([this.#person, id]);
          messages.delete(this.#messagesOf(id));
        }
      });
      for (const id of ids) {
        this.#summaries.delete(id);
        this.#unsaved.delete(id);
        this.#otherTabs.postMessage({ id, deleted: true });
      }
      await this.#saveTheRest();
    });
  }

  #inTurn(work) {
    return (this.#writes = this.#writes.then(work).then(() => this.dispatchEvent(new Event("change"))));
  }

  async #saveTheRest() {
    for (const chat of [...this.#unsaved.values()]) {
      if (!(await this.#write(chat, 0, false))) return;
    }
    if (this.trouble === "full") this.trouble = "";
  }

  async #write(chat, from, live) {
    const person = this.#person;
    const summary = await this.#attempt("readwrite", async (chats, messages) => {
      let { id, title } = chat;
      const stored = await resultOf(chats.get([person, id]));
      if (stored?.revision !== chat.revision) from = 0;
      // Another tab has changed it since it was read here. Both versions are kept.
      if (stored && stored.revision !== chat.revision) [id, title] = [newId(), `${title} (copy)`];
      const written = { person, id, title, model: chat.model, updated_at: chat.updated_at, revision: newId() };
      chats.put(written);
      messages.delete(this.#messagesOf(id, from));
      chat.messages.slice(from).forEach((message, index) => messages.put(message, [person, id, from + index]));
      return written;
    });
    if (!summary) {
      this.#unsaved.set(chat.id, chat);
      return false;
    }
    this.#unsaved.delete(chat.id);
    if (summary.id !== chat.id) Object.assign(chat, { id: summary.id, title: summary.title });
    chat.revision = summary.revision;
    this.#summaries.set(chat.id, summary);
    this.#otherTabs.postMessage({ id: chat.id, live });
    return true;
  }

  #messagesOf(id, from = 0) {
    return IDBKeyRange.bound([this.#person, id, from], [this.#person, id, Infinity]);
  }

  /** Run `work` in a transaction and resolve to its result. On failure, set `trouble` and resolve to undefined. */
  async #attempt(mode, work) {
    try {
      const transaction = await this.#begin(mode);
      const ended = new Promise((resolve, reject) => {
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
      });
      const stores = ["chats", "messages"].map((name) => transaction.objectStore(name));
      const [result] = await Promise.all([work(...stores), ended]);
      if (mode === "readwrite" && this.trouble === "blocked") this.trouble = "";
      return result;
    } catch (error) {
      this.trouble = { QuotaExceededError: "full", VersionError: "newer" }[error?.name] ?? "blocked";
    }
  }

  async #begin(mode) {
    try {
      return this.#database.transaction(["chats", "messages"], mode);
    } catch {
      // It is not open yet, or no longer: phones close it while the page is in the background.
      const database = (this.#database = await openDatabase());
      database.onversionchange = () => database.close();
      return database.transaction(["chats", "messages"], mode);
    }
  }
}
