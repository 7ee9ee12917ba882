// Chats as they are stored and exported. docs/reference/chat-format.md has the format; change both, and its version.

export const VERSION = 1;
const FORMAT = "homeserve-chats";
const TITLE_CHARACTERS = 60;
const PHOTO = /^data:image\/(jpeg|png|webp);base64,[\w+/=]+$/;

/** Make a random id. crypto.randomUUID is not available over plain HTTP. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newChat() {
  return { id: newId(), title: "", model: "", updated_at: Date.now(), messages: [] };
}

export function titleFor(text) {
  const characters = Array.from(text.slice(0, 1000).trim().replace(/\s+/g, " "));
  if (characters.length <= TITLE_CHARACTERS) return characters.join("") || "A photo";
  return `${characters.slice(0, TITLE_CHARACTERS).join("").replace(/ \S{0,15}$/, "")}…`;
}

export function toExport(chats) {
  const plain = chats.map(({ id, title, model, updated_at, messages }) => ({ id, title, model, updated_at, messages }));
  return JSON.stringify({ format: FORMAT, version: VERSION, chats: plain });
}

export function toText(chat) {
  const turn = ({ role, text, photos }) => `## ${role === "user" ? "You" : "Reply"}\n\n${"(A photo)\n\n".repeat(photos?.length ?? 0)}${text}`;
  return `${[`# ${chat.title}`, ...chat.messages.map(turn)].join("\n\n")}\n`;
}

/** Parse an exported file. It is untrusted, so only known fields are kept. Throws an Error to show to the user. */
export function fromExport(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("That file is cut short, or is not an export of chats. Nothing was imported.");
  }
  if (file?.format !== FORMAT) throw new Error("That file is not an export from this page. Nothing was imported.");
  if (file.version > VERSION) throw new Error("That file is from a newer homeserve. Update this one to import it.");
  if (file.version !== VERSION || !Array.isArray(file.chats) || !file.chats.every(isChat)) {
    throw new Error("That file is damaged. Nothing was imported.");
  }
  return file.chats.map((chat) => ({
    id: /^\w{1,40}$/.test(textOf(chat.id)) ? chat.id : newId(),
    title: textOf(chat.title) || titleFor(chat.messages[0].text),
    model: textOf(chat.model),
    updated_at: Number.isFinite(chat.updated_at) ? chat.updated_at : Date.now(),
    messages: chat.messages.map(readMessage),
  }));
}

const textOf = (value) => (typeof value === "string" ? value : "");
const listOf = (value) => (Array.isArray(value) ? value : []);
const isMessage = (message) => ["user", "assistant"].includes(message?.role) && typeof message.text === "string";
const isChat = (chat) => listOf(chat?.messages).length > 0 && chat.messages.every(isMessage);

export function question(text, photos) {
  return { role: "user", text, photos };
}

/** Make a new reply. It is marked as interrupted until it ends, since the page may be closed at any moment. */
export function emptyReply(model) {
  return { role: "assistant", text: "", blocks: [], thinking: "", model, ending: "interrupted", error: "", dropped_messages: 0 };
}

function readMessage(message) {
  if (message.role === "user") {
    return question(message.text, listOf(message.photos).filter((photo) => PHOTO.test(textOf(photo))));
  }
  return {
    ...emptyReply(textOf(message.model)),
    text: message.text,
    blocks: Array.isArray(message.blocks) ? message.blocks : [["p", {}, [message.text]]],
    thinking: textOf(message.thinking),
    ending: textOf(message.ending) || "stop",
    error: textOf(message.error),
    dropped_messages: Number(message.dropped_messages) || 0,
  };
}
