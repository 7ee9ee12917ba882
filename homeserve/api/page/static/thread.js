// The view of the open chat: its list of messages.

import { byId, element } from "./dom.js";
import { ReplyView, questionView } from "./messages.js";
import { Scrolling } from "./scrolling.js";

const PAGE_MESSAGES = 40;

export class Thread {
  #list = byId("messages");
  #scrolling = new Scrolling();
  #actions;
  #chat;
  #listening = new AbortController();

  /** `actions` has `edit(position, text)`, `retry()` and `nameOf(model)`. */
  constructor(actions) {
    this.#actions = actions;
  }

  /** Show a chat. `reply` is the one being written, if any: a Reply, or "elsewhere" for one in another tab. */
  show(chat, reply) {
    this.#chat = chat;
    this.#list.replaceChildren();
    const start = Math.max(0, chat.messages.length - PAGE_MESSAGES);
    this.#offerEarlier(start);
    this.redraw(chat, start, reply);
    this.#scrolling.toEnd();
  }

  /** Draw the messages from this position on anew. */
  redraw(chat, from, reply) {
    this.#chat = chat;
    this.#listening.abort();
    const drawn = [...this.#list.querySelectorAll(":scope > article")];
    for (const view of drawn.filter((view) => view.dataset.position >= from)) view.remove();
    for (const button of this.#list.querySelectorAll(".retry")) button.remove();
    this.#list.append(...this.#views(from, chat.messages.length, reply));
    byId("welcome").hidden = chat.messages.length > 0;
  }

  /** Bring the last question and its reply into sight. */
  followReply() {
    const reply = this.#list.lastElementChild;
    this.#scrolling.toEnd(reply.previousElementSibling, reply);
  }

  #views(from, to, reply) {
    return this.#chat.messages.slice(from, to).map((message, index) => {
      const position = from + index;
      const view = message.role === "user" ? this.#question(message, position) : this.#reply(message, position, reply);
      view.dataset.position = position;
      return view;
    });
  }

  #question(message, position) {
    return questionView(message, {
      edit: (text) => this.#actions.edit(position, text),
      laterCount: () => this.#chat.messages.length - position - 1,
    });
  }

  #reply(message, position, reply) {
    const view = new ReplyView(message, this.#actions.nameOf(message.model));
    if (position < this.#chat.messages.length - 1) view.finish();
    else if (reply === "elsewhere") view.update({ progress: { state: "elsewhere" } });
    else if (reply) this.#follow(reply, view);
    else view.finish(this.#actions.retry);
    return view.element;
  }

  #follow(reply, view) {
    const { signal } = (this.#listening = new AbortController());
    const end = () => {
      view.finish(this.#actions.retry);
      view.announce();
    };
    view.update({ progress: reply.progress });
    reply.addEventListener("update", ({ detail }) => view.update(detail), { signal });
    reply.addEventListener("end", end, { signal });
  }

  #offerEarlier(count) {
    if (!count) return;
    const start = Math.max(0, count - PAGE_MESSAGES);
    const showThem = () => {
      const views = this.#views(start, count);
      this.#scrolling.keepingPlace(() => {
        button.replaceWith(...views);
        this.#offerEarlier(start);
      });
      Object.assign(views.at(-1), { tabIndex: -1 }).focus({ preventScroll: true });
    };
    const button = element("button", { className: "plain earlier", onclick: showThem }, "Show earlier messages");
    this.#list.prepend(button);
  }
}
