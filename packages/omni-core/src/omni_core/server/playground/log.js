// Shows a conversation's turns, for Chat and for Talk.

import { element, setText } from "./dom.js";

const FOLLOW_PIXELS = 40; // A log that is this near its end follows new text.

/** Returns an empty turn, which `fillTurn` fills. */
export function turnElement(role, speaker) {
  return element("div", { className: `turn ${role}` }, element("b", {}, speaker), element("p"), element("small"));
}

/** Sets a turn's words, and the note under them. */
export function fillTurn(turn, words, note) {
  setText(turn.querySelector("p"), words);
  setText(turn.querySelector("small"), note);
}

export function scrollToEnd(log) {
  log.scrollTop = log.scrollHeight;
}

/** Makes a change to a log, which follows it unless the reader has scrolled up. */
export function following(log, change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) scrollToEnd(log);
}
