// Export chats to a file, and import them from one.

import { counted, download, toast } from "./dom.js";
import { fromExport, newId, toExport, toText } from "./format.js";

const MOST_IMPORT_BYTES = 400 * 2 ** 20;

export async function exportChats(store) {
  const chats = await store.loadAll();
  if (!chats.length) return toast("There are no chats to export.");
  download(`homeserve-chats-${new Date().toLocaleDateString("sv")}.json`, "application/json", toExport(chats));
}

export function saveAsText(chat) {
  download(`${chat.title.replace(/[^\p{L}\p{N} ]/gu, "").trim() || "chat"}.txt`, "text/plain", toText(chat));
}

/** Import a file's chats. An existing chat is overwritten only by a longer version of itself. */
export async function importChats(store, file) {
  let chats;
  try {
    if (file.size > MOST_IMPORT_BYTES) throw new Error("That file is over 400 MB, which is too large to import.");
    chats = fromExport(await file.text());
  } catch (error) {
    return toast(error.message);
  }
  const here = await store.loadAll();
  let imported = 0;
  for (const chat of chats) {
    // By its title too, since a version that was imported before may have been given a new id.
    const versions = here.filter(({ id, title }) => id === chat.id || title === chat.title);
    if (versions.some((version) => beginsWith(version, chat))) continue;
    const same = versions.find(({ id }) => id === chat.id);
    if (same && beginsWith(chat, same)) chat.revision = same.revision;
    else if (store.has(chat.id)) chat.id = newId();
    await store.save(chat);
    imported++;
  }
  const others = chats.length - imported;
  toast(`Imported ${counted(imported, "chat")}.${others ? ` ${others} ${others === 1 ? "was" : "were"} already here.` : ""}`);
}

function beginsWith(longer, shorter) {
  const said = (message) => JSON.stringify([message?.role, message?.text, message?.photos]);
  return shorter.messages.every((message, index) => said(message) === said(longer.messages[index]));
}
