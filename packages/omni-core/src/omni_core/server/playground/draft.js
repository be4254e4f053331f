// What this tab's user has typed and chosen. It is in localStorage, whose writes no reload can interrupt.
// Each tab has a draft of its own. A new tab takes over a closed tab's, or else copies an open tab's.

import { addRecord, recordsOf } from "./records.js";
import { STORAGE_NAME, VERSION, newId, reportStorage } from "./storage.js";

const PREFIX = `${STORAGE_NAME}:${VERSION}:draft:`;

/** Its `values` are by name. Records of the list "files" name it as their `draft`. */
export const draft = { id: newId(), changed: 0, isOpen: true, values: {} };

/** Returns the stored drafts, the last changed first. */
function storedDrafts() {
  const drafts = [];
  for (const key of Object.keys(localStorage).filter((name) => name.startsWith(PREFIX))) {
    try {
      const stored = JSON.parse(localStorage.getItem(key));
      if (stored.values) drafts.push(stored);
    } catch {
      // One damaged draft must not hide the others.
    }
  }
  return drafts.sort((one, other) => other.changed - one.changed);
}

/** Marks as closed the drafts of tabs that crashed, whose locks are free. Plain HTTP has no locks. */
async function closeAbandoned(drafts) {
  if (!navigator.locks) return;
  const { held } = await navigator.locks.query();
  for (const stored of drafts) stored.isOpen &&= held.some(({ name }) => name === PREFIX + stored.id);
}

/** Finds this tab's draft. The records must be open. */
export async function openDraft() {
  try {
    const drafts = storedDrafts();
    await closeAbandoned(drafts);
    const lastId = sessionStorage.getItem(PREFIX);
    const found = drafts.find(({ id }) => id === lastId) ?? drafts.find(({ isOpen }) => !isOpen) ?? drafts[0];
    if (found?.isOpen) {
      for (const { panel, file } of recordsOf("files", { draft: found.id })) {
        addRecord("files", { draft: draft.id, panel, file });
      }
    }
    if (found) Object.assign(draft, found, { id: found.isOpen ? draft.id : found.id, isOpen: true });
    sessionStorage.setItem(PREFIX, draft.id);
    navigator.locks?.request(PREFIX + draft.id, () => new Promise(() => {})); // It is held until the tab ends.
  } catch (error) {
    reportStorage("draft", error);
  }
  save();
  addEventListener("pagehide", () => {
    draft.isOpen = false;
    save();
  });
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) location.reload(); // Another tab may have taken this draft over since.
  });
}

function save() {
  try {
    localStorage.setItem(PREFIX + draft.id, JSON.stringify(draft));
    reportStorage("draft", null);
  } catch (error) {
    reportStorage("draft", error);
  }
}

/** Stores one value of the draft. */
export function remember(name, value) {
  draft.values[name] = value;
  draft.changed = Date.now();
  save();
}

/** Fills a panel's form in from the draft, and keeps the draft up to date with it. */
export function keepForm(panel) {
  for (const input of panel.querySelectorAll("textarea, input:not([type=file])")) {
    const name = `${panel.id}.${input.name}`;
    const property = input.type === "checkbox" ? "checked" : "value";
    if (name in draft.values) input[property] = draft.values[name];
    input.addEventListener("input", () => remember(name, input[property]));
  }
}

/** Sets a field's text as if the user had typed it. */
export function type(input, text) {
  input.value = text;
  input.dispatchEvent(new Event("input"));
}

/** Empties this tab's draft, and removes the others. Each tab that is open stores its own again. */
export function clearDrafts() {
  draft.values = {};
  try {
    for (const { id } of storedDrafts()) localStorage.removeItem(PREFIX + id);
  } catch {
    // Then nothing is stored, which `save` reports.
  }
  save();
}
