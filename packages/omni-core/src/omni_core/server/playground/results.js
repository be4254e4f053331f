// Shows a panel's results, newest first, until the user removes them.

import { element, linkButton, shorten, showList } from "./dom.js";
import { onRecords, recordsOf, removeRecords } from "./records.js";

const LABEL_LENGTH = 40;

/**
 * Keeps a panel's results in view, and returns the function that redraws them.
 * `create` and `update` are as for `showList`. "Remove all" leaves those that are not `isFinished`.
 */
export function showResults(panel, create, { update, isFinished = () => true } = {}) {
  const clear = panel.querySelector("[name=clear]");
  const finished = () => recordsOf(panel.id).filter(isFinished);

  function show() {
    showList(panel.querySelector(".results"), recordsOf(panel.id).reverse(), create, update);
    clear.hidden = finished().length < 2;
  }

  clear.addEventListener("click", () => {
    if (!confirm(`Remove these ${finished().length} results from this browser?`)) return;
    panel.focus({ preventScroll: true });
    removeRecords(finished());
  });
  onRecords(panel.id, show);
  show();
  return show;
}

/** Returns a result's figure: a `tag` element that shows its file, over a caption. */
export function mediaFigure(record, tag, properties, fileName) {
  const media = element(tag, { ...properties, src: URL.createObjectURL(record.file) });
  const save = element("a", { href: media.src, download: fileName }, "Save");
  return element("figure", {}, media, caption(record, save, removeButton(record)));
}

/** Returns a caption that says how a result was asked for, followed by these controls. */
export function caption({ prompt, seed, model, notices = [] }, ...controls) {
  const facts = [seed && `seed ${seed}`, model].filter(Boolean).map((text) => element("small", {}, text));
  const lines = [prompt, ...notices].filter(Boolean).map((text) => element("span", {}, text));
  const actions = element("span", { className: "actions" }, ...controls);
  return element("figcaption", {}, ...lines, ...facts, actions);
}

/** Returns the words by which a screen reader tells one result's buttons from another's. */
export const nameOf = ({ prompt, seed }) => shorten(prompt || `seed ${seed}`, LABEL_LENGTH);

export const removeButton = (record) => linkButton("Remove", `Remove: ${nameOf(record)}`, () => removeRecords([record]));

/** Plays a result that has just been made, if its panel is in view and the browser allows it. */
export function play(panel, { id }) {
  if (panel.hidden) return;
  panel.querySelector(`[data-id="${CSS.escape(id)}"] :is(audio, video)`)?.play().catch(() => {});
}
