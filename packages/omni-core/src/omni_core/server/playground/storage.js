// What the records and the drafts share: their format's version, and the warning that they are not kept.

import { $, setText } from "./dom.js";

/** docs/reference/playground.md describes the format. A change to it needs a new version, and a fixture. */
export const VERSION = 1;

/** Servers behind one proxy share an origin, but not a path. */
export const STORAGE_NAME = `omni-playground:${location.pathname}`;

const REASONS = {
  QuotaExceededError: "This browser's storage is full, so your newest work will be gone after a reload. " +
    "Save it, or remove older work to make room.",
  VersionError: "The work in this browser was stored by a newer omni, and is left as it is. " +
    "What you make now will be gone after a reload, so save what you need.",
};
const UNAVAILABLE = "This browser does not let the page store anything, so your work will be gone after a reload. " +
  "Save what you need, or allow this site to store data.";

const failures = new Map();

/** Shows why one part of the storage cannot keep work, or with no error, that it can again. */
export function reportStorage(part, error) {
  if (error) failures.set(part, REASONS[error.name] ?? UNAVAILABLE);
  else failures.delete(part);
  const [first = ""] = failures.values();
  setText($("#storage-warning"), first);
}

/** Returns a random id. `crypto.randomUUID` is missing on plain HTTP. */
export const newId = () => [...crypto.getRandomValues(new BigUint64Array(2))].map((part) => part.toString(36)).join("");
