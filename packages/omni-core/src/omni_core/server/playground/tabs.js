// Offers a tab for each panel that the chosen model serves, or that holds earlier work.

import { $, element, setText } from "./dom.js";
import { draft, remember } from "./draft.js";
import { offerFields } from "./forms.js";
import { onRecords, recordsOf } from "./records.js";
import { chosenModel, offerFor, onServer, server } from "./watch.js";

const ASLEEP = "This model is asleep. It refuses requests until the server's operator wakes it.";

/** Keeps the tabs, and the form in each panel, in line with the chosen model. */
export function showTabs(panels) {
  const tabList = $("[role=tablist]");
  const tabs = new Map(panels.map((panel) => [panel, tabFor(panel)]));
  let available = [];
  let selected = null;
  let modelId = null;

  function tabFor(panel) {
    const tab = element("button", { type: "button", role: "tab", onclick: () => choose(panel) }, panel.ariaLabel);
    tab.setAttribute("aria-controls", panel.id);
    return tab;
  }

  function choose(panel) {
    remember("panel", panel.id);
    select(panel);
  }

  function select(chosen) {
    selected = chosen;
    for (const [panel, tab] of tabs) {
      const isNew = panel === chosen && panel.hidden;
      tab.setAttribute("aria-selected", panel === chosen);
      tab.tabIndex = panel === chosen ? 0 : -1;
      panel.hidden = panel !== chosen;
      if (isNew) panel.dispatchEvent(new Event("shown"));
    }
  }

  function update() {
    const model = chosenModel();
    if (!model) return;
    const now = panels.filter((panel) => offerFor(panel) || recordsOf(panel.id).length || isRunning(panel));
    if (now.length !== available.length || now.some((panel) => !available.includes(panel))) {
      available = now;
      tabList.replaceChildren(...available.map((panel) => tabs.get(panel)));
    }
    tabList.hidden = available.length < 2;
    panels.forEach(updatePanel);
    const last = selected ?? panels.find(({ id }) => id === draft.values.panel);
    const isAnotherModel = modelId !== null && model.id !== modelId;
    const stays = available.includes(last) && (!isAnotherModel || offerFor(last));
    select(stays ? last : (available.find(offerFor) ?? available[0]));
    if (isAnotherModel && selected) remember("panel", selected.id);
    modelId = model.id;
  }

  onServer(update);
  for (const { id } of panels) onRecords(id, update);
  tabList.addEventListener("keydown", (event) => {
    const at = available.indexOf(selected);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    choose(available.at(to % available.length));
    tabs.get(selected).focus();
  });
}

const isRunning = (panel) => Boolean(panel.querySelector("[aria-disabled=true]"));

function updatePanel(panel) {
  const offer = offerFor(panel);
  panel.querySelector("form").hidden = !offer && !isRunning(panel);
  if (offer) offerFields(panel, offer.fields);
  setText(panel.querySelector(".notice"), noticeFor(panel, offer));
}

function noticeFor(panel, offer) {
  if (offer) return offer.asleep && server.report.stages ? ASLEEP : "";
  const able = server.offers.models.find(({ panels }) => panel.id in panels);
  const remedy = able ? ` To go on, choose ${able.id}.` : "";
  return `${chosenModel().id} cannot do this. Your earlier work is kept here.${remedy}`;
}
