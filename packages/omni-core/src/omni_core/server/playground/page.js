// Asks for the key, offers the panels that the model can serve, and watches the stages' health.

import { chat } from "./chat.js";
import { pictures, speak, transcribe, video } from "./media.js";
import { element, onSubmit, setText } from "./parts.js";
import { health, json, useKey } from "./server.js";
import { talk } from "./talk.js";

const POLL_MS = 2000;
const PANELS = [ // A section's id, what runs it, and the abilities that it needs.
  ["chat", chat, "chat"],
  ["talk", talk, "chat", "transcription"],
  ["pictures", pictures, "images"],
  ["video", video, "videos"],
  ["speak", speak, "speech"],
  ["transcribe", transcribe, "transcription"],
];
const STATES = { ok: ["Healthy", "good"], down: ["A stage is down", "bad"], draining: ["Shutting down", ""] };

const $ = (selector) => document.querySelector(selector);
const unlock = $("#unlock");
const tabList = $("[role=tablist]");
let model = null;

function select(chosen) {
  for (const tab of tabList.children) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
}

/** Adds a tab for each panel that the first model can serve. It does so only once. */
async function offerPanels() {
  const { data } = await json("v1/models");
  if (model) return;
  [model] = data;
  setText($("#model"), model.id);
  document.title = `${model.id} · omni`;
  for (const [id, run, ...needs] of PANELS) {
    if (!needs.every((ability) => model.abilities.includes(ability))) continue;
    const panel = Object.assign(document.getElementById(id), { role: "tabpanel" });
    const tab = element("button", { type: "button", role: "tab", onclick: () => select(tab) }, panel.ariaLabel);
    tab.setAttribute("aria-controls", id);
    tabList.append(tab);
    run(panel, model);
  }
  select(tabList.firstChild);
  tabList.hidden = tabList.children.length < 2;
  setText($("#problem"), tabList.firstChild ? "" : "The playground has no panel for this pipeline.");
}

/** Returns the list item that shows one stage's health. */
function stageItem({ kind, model: name, healthy, requests, replicas }) {
  const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  const ready = replicas.filter(({ state }) => state === "ready").length;
  const restarts = replicas.reduce((sum, replica) => sum + replica.restarts, 0);
  const isStarting = replicas.some(({ state }) => state === "starting");
  let [state, tone] = ["down", "bad"];
  if (healthy) [state, tone] = ["ready", "good"];
  else if (isStarting) [state, tone] = ["starting", ""];
  const facts = [requests ? count(requests, "request") : "idle"];
  if (replicas.length > 1) facts.push(`${ready} of ${replicas.length} replicas ready`);
  if (restarts) facts.push(count(restarts, "restart"));
  return element(
    "li",
    {},
    element("b", {}, kind),
    element("span", { className: `state ${tone}` }, state),
    element("span", { className: "note" }, name ?? ""),
    element("span", { className: "note" }, facts.join(" · ")),
  );
}

async function showHealth() {
  const report = await health().catch(() => ({}));
  const [text, tone] = STATES[report.status] ?? ["No answer", "bad"];
  setText($("#health"), text);
  $("#health").className = `state ${tone}`;
  $("aside").hidden = !report.stages;
  setText($("#backend"), report.platform ?? "");
  const list = $("#stages");
  const items = (report.stages ?? []).map(stageItem);
  const isSame = items.map((item) => item.textContent).join("") === list.textContent;
  if (!isSame) list.replaceChildren(...items); // Replacing them drops the reader's selection.
  return report;
}

/** Polls the server's health, and asks for the key or offers the panels when that is due. */
async function watch() {
  const isAsking = !unlock.hidden; // Read first: the key may be given while this poll is out.
  const { status, stages } = await showHealth();
  if (status && !stages && !isAsking) { // Without its key, a server tells only its status.
    unlock.hidden = false;
    unlock.elements.key.focus();
  }
  if (stages && !model) await offerPanels().catch((error) => setText($("#problem"), error.message));
  setTimeout(watch, POLL_MS);
}

onSubmit(unlock, async () => {
  useKey(unlock.elements.key.value);
  await offerPanels();
  await showHealth();
  unlock.reset();
  unlock.hidden = true;
  $("section:not([hidden]) :is(textarea, input, button)")?.focus();
});

tabList.addEventListener("keydown", (event) => {
  const tabs = [...tabList.children];
  const at = tabs.indexOf(event.target);
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  const tab = tabs.at(to % tabs.length);
  select(tab);
  tab.focus();
});

watch();
