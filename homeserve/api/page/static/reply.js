// Stream one reply into its chat and save it, even while another chat is being shown.

import { emptyReply } from "./format.js";
import { streamReply } from "./server.js";

const SAVE_EVERY_MS = 2000;
const MOST_MESSAGES = 4000;
const ENVELOPE_BYTES = 2048;

const FAILURES = {
  offline: "The server could not be reached.",
  locked: "This link no longer works.",
  outside_hours: "Your chat time is over for now. Your message is kept, so you can try again later.",
  model_not_allowed: "You cannot use this model any more. Try again with another.",
  cancelled: "This reply was ended on the server.",
  queue_full: "The server is too busy right now. Try again in a moment.",
  queue_timeout: "The server stayed too busy to answer. Try again in a moment.",
  key_limit_reached: "You have too many replies going at once. Try again when one has finished.",
  shutting_down: "The server is restarting or shutting down.",
  context_length_exceeded: "This message is too long for the model. Shorten it, or send it in parts.",
  body_too_large: "This message is too large to send. Shorten it, or leave out a photo.",
};

/** Fires "update" with each event from the daemon, and then "end". */
export class Reply extends EventTarget {
  progress = { state: "sending" };
  #stopper = new AbortController();
  #stopped = false;

  constructor(chat, model) {
    super();
    this.chat = chat;
    this.model = model;
    this.message = emptyReply(model.name);
  }

  stop() {
    this.#stopped = true;
    this.#stopper.abort();
  }

  /** Request a reply to the chat's last message, and stream it into the chat. */
  async run(session, store, think) {
    const { chat, message, model } = this;
    const history = historyOf(chat.messages, model.sees, session.bodyBytes);
    const from = chat.messages.push(message) - 1;
    const save = (live) => store.save(chat, { from, live });
    const saveNow = () => save(true);
    const saver = setInterval(saveNow, SAVE_EVERY_MS);
    document.addEventListener("visibilitychange", saveNow); // a phone may never run the page again
    store.save(chat, { from: from - 1, live: true });
    try {
      const request = { model: model.name, messages: history.messages, ...(model.thinks && { think }) };
      for await (const event of streamReply(session.key, request, this.#stopper)) {
        this.#take(event, history.leftOut);
        this.dispatchEvent(new CustomEvent("update", { detail: event }));
      }
    } catch (failure) {
      this.#fail(failure);
    }
    clearInterval(saver);
    document.removeEventListener("visibilitychange", saveNow);
    this.dispatchEvent(new Event("end"));
    save(false);
  }

  #take({ progress, thinking = "", text = "", patch, end }, leftOut) {
    const { message } = this;
    this.progress = progress ?? this.progress;
    message.thinking += thinking;
    message.text += text;
    if (patch) applyPatch(message.blocks, patch);
    if (end) Object.assign(message, { ending: end.reason, dropped_messages: leftOut + end.dropped_messages });
  }

  #fail({ code, message: words }) {
    const begun = this.message.text || this.message.thinking;
    if (this.#stopped) this.message.ending = "stopped";
    else if (code === "offline" && begun) this.#failWith("The connection was lost before this reply was finished.");
    else this.#failWith(FAILURES[code] ?? words);
  }

  #failWith(error) {
    Object.assign(this.message, { ending: "failed", error });
  }
}

function applyPatch(stored, { kept_blocks, kept_parts, blocks }) {
  const [first, ...others] = blocks;
  if (!kept_parts) return stored.splice(kept_blocks, Infinity, ...blocks);
  stored[kept_blocks][2].splice(kept_parts, Infinity, ...(first?.[2] ?? []));
  stored.splice(kept_blocks + 1, Infinity, ...others);
}

/** The latest messages that one request can carry. The daemon then drops what the model has no room for. */
function historyOf(all, sees, bodyBytes) {
  const sizeOf = (message) => new Blob([JSON.stringify(message)]).size + 1;
  const spoken = all.filter(({ text, photos }) => text || photos?.length);
  const messages = [];
  let roomBytes = bodyBytes - ENVELOPE_BYTES;
  for (const { role, text, photos = [] } of spoken.slice(-MOST_MESSAGES).reverse()) {
    const isLatest = !messages.length;
    const pictures = photos.map((url) => ({ type: "image_url", image_url: { url } }));
    let message = { role, content: photos.length ? [...pictures, { type: "text", text }] : text };
    // Drop old photos first, so that they do not crowd out earlier text.
    if (photos.length && !isLatest && (!sees || sizeOf(message) > roomBytes / 2)) {
      message = { role, content: `[A photo that is no longer attached]\n${text}` };
    }
    if ((roomBytes -= sizeOf(message)) < 0 && !isLatest) break;
    messages.push(message);
  }
  while (messages.at(-1).role !== "user" && messages.length > 1) messages.pop();
  return { messages: messages.reverse(), leftOut: spoken.length - messages.length };
}
