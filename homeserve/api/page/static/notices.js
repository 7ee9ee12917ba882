// The banners for problems: no server, no valid key, a rule that stops the person, or no storage.

import { announce, byId } from "./dom.js";

const STORAGE_TROUBLES = {
  full: "This browser's storage is full, so new messages are not being saved. Export your chats, then delete some.",
  blocked: "This browser is not letting the page save. Your chats will be gone when you close it.",
  newer: "Your chats were saved by a newer version of this page. They are safe, but new ones are not being saved. Try reloading.",
};

/** Show or hide a notice, and announce its text to screen readers when that changes. */
function show(box, place, text) {
  box.hidden = !text;
  if (text && place.textContent !== text) announce(text);
  place.textContent = text;
}

/** Say why the person's rules let them send nothing just now, or return "". */
export function ruleInTheWay({ state, outsideHours, models }) {
  if (state !== "ready") return "";
  if (!models.length) return "None of your models is on this server just now. Ask whoever looks after it.";
  const [start, end] = outsideHours.split("-");
  return outsideHours && `It is time for a break. You can chat from ${start} to ${end}. Anything you type will wait here.`;
}

export function showSession(session) {
  const { state, detail, key } = session;
  const away = navigator.onLine
    ? "The server cannot be reached. It may be off, or you may be away from home. Trying again…"
    : "This device is offline. Your chats can still be read.";
  const words = { offline: away, starting: `The server is not ready yet. ${detail}` };
  show(byId("connection"), byId("connection"), words[state] ?? ruleInTheWay(session));
  const refusal = key ? "Your link has been revoked or replaced" : "You need an invitation";
  show(byId("locked"), byId("locked").querySelector("h2"), state === "locked" ? refusal : "");
  byId("composer").hidden = state === "locked";
  document.body.classList.toggle("locked", state === "locked");
}

export function showStorage({ trouble }) {
  show(byId("unsaved"), byId("unsaved").firstChild, STORAGE_TROUBLES[trouble] ?? "");
}
