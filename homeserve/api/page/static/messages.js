// The views of one message: a question with its editor, or a reply with its progress.

import { announce, copyButton, counted, element, fitToText, iconButton, isSendKey } from "./dom.js";
import { showBlocks, showPatch } from "./markdown.js";

const SHOW_AFTER_MS = 500; // most waits are over sooner, and words that flash by only distract
const ANNOUNCE_AFTER_MS = 2500;
const MOST_ANNOUNCED_CHARACTERS = 1500;

const ENDINGS = {
  stopped: "Stopped.",
  length: "The reply reached its length limit. Ask for the rest to go on.",
  interrupted: "This reply was interrupted.",
};

const heading = (text) => element("h2", { className: "unseen" }, text);

/** Build a question's element. `edit(text)` resends it; `laterCount()` is how many messages that would replace. */
export function questionView(message, { edit, laterCount }) {
  const photos = message.photos.map((src) => element("img", { src, alt: "Your photo" }));
  const editButton = iconButton("edit", "Edit this message", () => {
    view.replaceChildren(heading("You"), editor(message.text, laterCount(), edit, close));
    const field = view.querySelector("textarea");
    fitToText(field);
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  });
  editButton.classList.add("asks");
  const parts = [
    heading("You"),
    photos.length > 0 && element("div", { className: "photos" }, ...photos),
    message.text && element("p", { className: "bubble", dir: "auto" }, message.text),
    element("div", { className: "actions" }, copyButton("Copy this message", () => message.text), editButton),
  ].filter(Boolean);
  const close = () => {
    view.replaceChildren(...parts);
    editButton.focus();
  };
  const view = element("article", { className: "question" }, ...parts);
  return view;
}

function editor(text, laterCount, edit, close) {
  const field = element("textarea", { value: text, rows: 1, dir: "auto", "aria-label": "Your message" });
  const warning = laterCount > 1 ? `Sending replaces the ${counted(laterCount, "message")} below.` : "";
  const form = element(
    "form",
    { className: "editor" },
    field,
    element(
      "div",
      { className: "inline end" },
      element("span", { className: "small" }, warning),
      element("button", { type: "button", className: "plain", onclick: close }, "Cancel"),
      element("button", { className: "filled asks" }, "Send again"),
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    edit(field.value.trim());
  };
  field.oninput = () => fitToText(field);
  field.onkeydown = (event) => {
    if (event.key === "Escape") close();
    else if (isSendKey(event)) form.onsubmit(event);
  };
  return form;
}

function describe({ state, ahead, percent, for_voice }, modelName) {
  switch (state) {
    case "waiting": return ahead ? `Waiting for a turn, with ${ahead} ahead of you` : "Waiting for a turn";
    case "looking": return "Looking at the photo";
    case "reading": return `Reading the chat, ${percent}%`;
    case "paused": return for_voice ? "Paused for a voice command" : "Paused for another request";
    case "loading": return modelName ? `Loading ${modelName}` : "Waking up";
    case "swapping": return "Waiting for another model to finish";
    case "restarting": return "The model is restarting. This reply will go on";
    case "elsewhere": return "Being written in another tab";
    default: return "";
  }
}

export class ReplyView {
  #message;
  #modelName;
  #thought = element("div", { dir: "auto" });
  #summary = element("summary");
  #thinking = element("details", { className: "thinking" }, this.#summary, this.#thought);
  #body = element("div", { className: "markdown" });
  #words = element("span");
  #bar = element("progress", { max: 100, "aria-hidden": "true" });
  #status = element("p", { className: "status" }, element("span", { className: "pulse" }), this.#words, this.#bar);
  #footer = element("div");
  #progress = {};
  #timers = [];
  #settled = false;
  #announced = new Set();

  /** `modelName` is empty where there is only one model. */
  constructor(message, modelName) {
    this.#message = message;
    this.#modelName = modelName;
    this.element = element("article", { className: "reply" }, heading("Reply"), this.#thinking, this.#body, this.#footer);
    this.#thought.append(message.thinking.trimStart());
    showBlocks(this.#body, message.blocks);
  }

  /** Show one streamed event, which has already been applied to the message. */
  update({ progress, thinking, patch }) {
    if (thinking) this.#thought.lastChild.appendData(this.#thought.lastChild.length ? thinking : thinking.trimStart());
    if (patch) showPatch(this.#body, patch);
    if (progress && progress.state !== this.#progress.state) this.#enter(progress.state);
    this.#progress = progress ?? this.#progress;
    this.#showProgress();
  }

  /** Show the finished reply's notes and buttons. Only the last reply is given `retry`. */
  finish(retry) {
    const message = this.#message;
    this.#timers.forEach(clearTimeout);
    this.#showThinking(false);
    const note = this.#note();
    const retryButton = note
      ? element("button", { className: "plain asks retry", onclick: retry }, "Try again")
      : Object.assign(iconButton("retry", "Answer again", retry), { className: "icon asks retry" });
    const dropped = message.dropped_messages;
    const forgotten = `The chat is long, so this reply did not see its first ${dropped > 1 ? counted(dropped, "message") : "message"}.`;
    this.#footer.replaceChildren(
      element(
        "div",
        {},
        note && element("p", { className: `note ${message.error && "failed"}` }, element("span", {}, note), retry && retryButton),
        retry && dropped > 0 && element("p", { className: "note" }, forgotten),
        message.text && element(
          "div",
          { className: "actions" },
          copyButton("Copy this reply", () => message.text.trim()),
          retry && !note && retryButton,
          this.#modelName && element("span", { className: "small" }, this.#modelName),
        ),
      ),
    );
  }

  /** Read the finished reply to screen readers. Following the stream, they would never finish a sentence. */
  announce() {
    const text = this.#body.innerText.trim();
    const tooLong = text.length > MOST_ANNOUNCED_CHARACTERS;
    announce([tooLong ? "The reply is ready, and is long. It follows the last heading." : text, this.#note()].join(" ").trim());
  }

  #note() {
    const { error, ending, text } = this.#message;
    return error || (Object.hasOwn(ENDINGS, ending) ? ENDINGS[ending] : text.trim() ? "" : "The model gave no answer.");
  }

  #enter(state) {
    this.#timers.forEach(clearTimeout);
    this.#settled = state === "elsewhere";
    const show = () => {
      this.#settled = true;
      this.#showProgress();
    };
    const say = () => {
      const words = describe(this.#progress, this.#modelName) || (this.#message.text ? "Writing" : "Thinking");
      if (this.#announced.has(state) || state === "sending" || !this.element.isConnected) return;
      this.#announced.add(state);
      announce(`${words}.`);
    };
    this.#timers = [setTimeout(show, SHOW_AFTER_MS), setTimeout(say, ANNOUNCE_AFTER_MS)];
  }

  #showProgress() {
    const words = this.#settled ? describe(this.#progress, this.#modelName) : "";
    const { thinking, text } = this.#message;
    const isThinking = Boolean(thinking.trim()) && !text;
    this.#showThinking(isThinking);
    if (this.#words.textContent !== words) this.#words.textContent = words;
    this.#bar.hidden = !words || this.#progress.state !== "reading";
    this.#bar.value = this.#progress.percent ?? 0;
    this.#status.hidden = isThinking && !words;
    if (!this.#status.parentNode) this.#footer.replaceChildren(this.#status);
  }

  #showThinking(active) {
    const label = active ? "Thinking…" : "Thoughts";
    this.#thinking.hidden = !this.#thought.lastChild.length;
    this.#thinking.classList.toggle("active", active);
    if (this.#summary.textContent !== label) this.#summary.textContent = label;
  }
}
