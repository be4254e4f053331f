// The user's work, in IndexedDB. Each piece is its own record, so two tabs never overwrite each other's.
// The page reads a copy in memory, which goes on working if the browser stores nothing.

import { STORAGE_NAME, VERSION, newId, reportStorage } from "./storage.js";

const STORE = "records";
const RETRY_MS = 3000; // A browser frees the room of a removed file only some time later.

const records = new Map();
const unsaved = new Map(); // By id, the error that kept a change out of the database.
const listeners = [];
const otherTabs = new BroadcastChannel(STORAGE_NAME);
let database = null;
let lastTime = 0;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const reading = () => database.transaction(STORE).objectStore(STORE);

/** Reads the stored records, and from then on follows what other tabs do to them. */
export async function openRecords() {
  try {
    const request = indexedDB.open(STORAGE_NAME, VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    database = await result(request);
    database.onversionchange = () => { // A newer page waits until this one lets go.
      database.close();
      lose({ name: "VersionError" });
    };
    database.onclose = () => lose(new Error("The site's data was cleared."));
    otherTabs.onmessage = ({ data: id }) => reread(id).catch(lose);
    for (const record of await result(reading().getAll())) records.set(record.id, record);
    setInterval(() => [...unsaved.keys()].forEach(save), RETRY_MS);
  } catch (error) {
    lose(error);
  }
}

function lose(error) {
  database = otherTabs.onmessage = null;
  reportStorage("database", error);
}

async function reread(id) {
  const record = await result(reading().get(id));
  if (record && unsaved.has(id)) return; // This tab has more of it than the database does.
  const { list } = record ?? records.get(id) ?? {};
  if (record) records.set(id, record);
  else records.delete(id);
  announce(list);
}

function announce(list) {
  for (const listener of listeners) if (listener.list === list) listener.run();
}

/** Calls `run` after each change to a list, by this tab or by another. */
export function onRecords(list, run) {
  listeners.push({ list, run });
}

/** Returns the records of a list that have these values, oldest first. */
export function recordsOf(list, values = {}) {
  const wanted = Object.entries({ list, ...values });
  const found = [...records.values()].filter((record) => wanted.every(([name, value]) => record[name] === value));
  return found.sort((one, other) => one.created - other.created);
}

/** Adds a record to the end of a list, and returns it. */
export function addRecord(list, values) {
  lastTime = Math.max(Date.now(), lastTime + 1);
  const record = { id: newId(), created: lastTime, ...values, list };
  records.set(record.id, record);
  save(record.id);
  announce(list);
  return record;
}

/** Changes a record, unless the user has removed it. */
export function updateRecord(id, values) {
  const record = records.get(id);
  if (!record) return;
  Object.assign(record, values);
  save(id);
  announce(record.list);
}

export function removeRecords(removed) {
  for (const { id } of removed) {
    records.delete(id);
    save(id);
  }
  new Set(removed.map(({ list }) => list)).forEach(announce);
}

export const removeAllRecords = () => removeRecords([...records.values()]);

/** Makes the database agree with the memory about one record. */
async function save(id) {
  if (!database) return;
  try {
    await new Promise((resolve, reject) => {
      const transaction = database.transaction(STORE, "readwrite");
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
      if (records.has(id)) transaction.objectStore(STORE).put(records.get(id));
      else transaction.objectStore(STORE).delete(id);
      transaction.commit(); // Otherwise a reload just now would undo it.
    });
    unsaved.delete(id);
    otherTabs.postMessage(id);
  } catch (error) {
    unsaved.set(id, error ?? new Error("The write was aborted."));
  }
  const [firstError] = unsaved.values();
  reportStorage("records", firstError);
}
