// Polls the server for its health and its models, and knows which model the user has chosen.

import { draft, remember } from "./draft.js";
import { health, json, polling } from "./server.js";

const POLL_MS = 2000;

/** What the latest poll found. */
export const server = {
  report: {}, // That of /health. It is empty if the server did not answer.
  offers: null, // The last that were heard, which outlast an outage.
  askedAt: 0, // When that poll began, by `performance.now`.
};

const listeners = [];

/** Calls `run` after each poll, and when another model is chosen. */
export function onServer(run) {
  listeners.push(run);
}

const announce = () => listeners.forEach((run) => run());

export const fetchOffers = () => json("v1/omni/playground", polling());

/** Asks the server once. */
export async function poll() {
  const askedAt = performance.now();
  let report = {};
  let { offers } = server;
  try {
    const answer = await health();
    if (answer.stages) offers = await fetchOffers(); // Without its key, a server tells only its status.
    report = answer;
  } catch {
    // The empty report says that it did not answer.
  }
  if (askedAt < server.askedAt) return; // A later poll has overtaken this one.
  Object.assign(server, { report, offers, askedAt });
  announce();
}

/** Polls for as long as the page is open. */
export function watchServer() {
  const repeat = () => poll().finally(() => setTimeout(repeat, POLL_MS));
  repeat();
  addEventListener("online", poll);
  addEventListener("offline", poll);
  // A browser slows the timers of a tab that is out of sight.
  document.addEventListener("visibilitychange", () => document.hidden || poll());
}

/** Returns the model that the user chose, or while that is not served, the first that chats or else has a panel. */
export function chosenModel() {
  const models = server.offers?.models ?? [];
  const hasPanel = ({ panels }) => Object.keys(panels).length > 0;
  const usual = models.find(({ panels }) => panels.chat) ?? models.find(hasPanel) ?? models[0];
  return models.find(({ id }) => id === draft.values.model) ?? usual;
}

export function chooseModel(id) {
  remember("model", id);
  announce();
}

/** Returns what the chosen model offers in a panel, with its name as `model`, if it serves that panel. */
export function offerFor(panel) {
  const model = chosenModel();
  const offer = model?.panels[panel.id];
  return offer && { ...offer, model: model.id };
}

/** Returns whether the latest poll found that a panel's requests can be served. */
export function isServing(panel) {
  const { status, stages } = server.report;
  return Boolean(stages) && ["ok", "partly_asleep"].includes(status) && !offerFor(panel)?.asleep;
}
