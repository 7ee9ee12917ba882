// The list of chats: beside the chat on a wide screen, and a drawer over it on a narrow one.

import { byId, element } from "./dom.js";

const SEARCH_FROM_CHATS = 8;
const DAY_MS = 86_400_000;

const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

function periodOf(time) {
  const daysAgo = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY_MS);
  if (daysAgo <= 0) return "Today";
  if (daysAgo === 1) return "Yesterday";
  return daysAgo < 7 ? "The past week" : "Earlier";
}

export class Sidebar {
  #narrow = matchMedia("(max-width: 55rem)");
  #chats = [];
  #currentId;
  #drawn = "";

  constructor() {
    byId("open-sidebar").onclick = () => this.#setOpen(true);
    byId("close-sidebar").onclick = byId("scrim").onclick = () => this.close();
    byId("sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && this.close());
    byId("chats").addEventListener("click", ({ target }) => target.closest("a") && this.close());
    byId("search").oninput = () => this.#draw();
    this.#narrow.onchange = () => this.#setOpen(false);
  }

  close() {
    if (!byId("main").inert) return;
    this.#setOpen(false);
    byId("open-sidebar").focus();
  }

  show(chats, currentId) {
    [this.#chats, this.#currentId] = [chats, currentId];
    this.#draw();
  }

  #setOpen(open) {
    document.body.classList.toggle("drawer-open", open);
    byId("main").inert = open;
    byId("open-sidebar").setAttribute("aria-expanded", open);
    if (open) byId("close-sidebar").focus();
  }

  #draw() {
    const search = byId("search");
    search.hidden = this.#chats.length < SEARCH_FROM_CHATS && !search.value;
    const words = folded(search.value).split(/\s+/);
    const rows = this.#chats
      .filter(({ title }) => words.every((word) => folded(title).includes(word)))
      .map(({ id, title, updated_at }) => ({ id, title, period: periodOf(updated_at), current: id === this.#currentId }));
    const empty = this.#chats.length ? "No chat has that in its name." : "Your chats will be listed here.";
    // A reply is saved every few seconds, and drawing again would drop the focus.
    if (this.#drawn === (this.#drawn = JSON.stringify([rows, empty]))) return;
    const focused = document.activeElement.closest("#chats a")?.hash;
    const groups = [...new Set(rows.map(({ period }) => period))].flatMap((period) => [
      element("h2", {}, period),
      element("ul", {}, ...rows.filter((row) => row.period === period).map(item)),
    ]);
    byId("chats").replaceChildren(...(rows.length ? groups : [element("p", { className: "small" }, empty)]));
    if (focused) [...byId("chats").querySelectorAll("a")].find(({ hash }) => hash === focused)?.focus();
  }
}

function item({ id, title, current }) {
  const properties = { href: `#chat=${id}`, className: "row", dir: "auto", "aria-current": current ? "page" : "false" };
  return element("li", {}, element("a", properties, element("span", {}, title)));
}
