// Track the signed-in person and the server's state. The session fires "change" whenever either may have changed.

import { inBrowser } from "./remembered.js";
import { fetchSession } from "./server.js";

const KEY = /hs-[\w-]+/g; // not only hex: a container's owner may choose its first key
const RETRY_MS = 2000;
const CHECK_MS = 30_000;

/** Find the key in a link: the last match, since the host name may look like a key too. */
export const keyIn = (text) => text.match(KEY)?.at(-1) ?? "";

export class Session extends EventTarget {
  /** "connecting", "ready", "starting", "offline" or "locked". */
  state = "connecting";
  /** The daemon's explanation, while it is starting. */
  detail = "";
  key = inBrowser.get("key");
  /** The person's name. It is stored, so that their chats can be read while offline or after the key is revoked. */
  person = inBrowser.get("person");
  models = [];
  bodyBytes = Infinity;
  /** The person's hours, as "07:00-20:00", while it is outside them. Otherwise "". */
  outsideHours = "";
  #invitation = "";
  #timer;
  #checks = 0;

  constructor() {
    super();
    const check = () => document.hidden || this.check();
    for (const name of ["online", "offline", "visibilitychange"]) addEventListener(name, check);
    addEventListener("storage", ({ key }) => {
      if (key !== "homeserve.key" && key !== null) return;
      this.#become(inBrowser.get("key"), inBrowser.get("person")); // in another tab, someone signed in or out
      this.check();
    });
  }

  /** Try a link's key. One that is refused does not replace one that works. */
  accept(key) {
    this.#invitation = key;
    return this.check();
  }

  signOut() {
    this.#remember("", "");
    this.#become("", "");
    return this.check();
  }

  async check() {
    const number = ++this.#checks;
    const key = this.#invitation || this.key;
    clearTimeout(this.#timer);
    const answer = await fetchSession(key).catch((failure) => ({ failure }));
    if (number !== this.#checks) return;
    const { failure } = answer;
    if (!failure) {
      this.#become(key, answer.person);
      const remembered = this.#remember(key, answer.person);
      if (this.#invitation && remembered) this.dispatchEvent(new Event("accepted"));
      Object.assign(this, { state: "ready", models: answer.models, bodyBytes: answer.body_bytes, outsideHours: answer.outside_hours });
      this.#invitation = "";
    } else if (failure.code === "locked" && this.#invitation) {
      this.#invitation = "";
      this.dispatchEvent(new Event("refused"));
      return this.check();
    } else {
      this.state = ["locked", "offline"].includes(failure.code) ? failure.code : "starting";
      this.detail = failure.message;
    }
    const settled = ["ready", "locked"].includes(this.state);
    this.#timer = setTimeout(() => document.hidden || this.check(), settled ? CHECK_MS : RETRY_MS);
    this.dispatchEvent(new Event("change"));
  }

  #become(key, person) {
    Object.assign(this, { key, person });
  }

  #remember(key, person) {
    inBrowser.set("person", person); // first, since other tabs act on the key
    return inBrowser.set("key", key);
  }
}
