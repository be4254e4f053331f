// Shows the server's state in the header, and each stage's beside the panels.

import { $, count, element, setText } from "./dom.js";
import { onServer, server } from "./watch.js";

const STATES = { // By the status of /health: its name, its tone, and what it means for the user.
  ok: ["Healthy", "good", ""],
  partly_asleep: ["Partly asleep", "", ""],
  asleep: ["Asleep", "", ""],
  down: ["A stage is down", "bad", "Requests that need that stage fail until it is running again."],
  draining: ["Shutting down", "", "The server is finishing the work that it has, and takes no more."],
};
const NO_ANSWER = ["No answer", "bad", "The server does not answer. The page goes on by itself when it is back."];
const SLEEP_STATES = { draining: "falling asleep", falling_asleep: "falling asleep", asleep: "asleep", waking: "waking" };

/** Keeps the header and the list of stages up to date. */
export function showHealth() {
  onServer(() => {
    const { report } = server;
    const [name, tone, meaning] = stateOf(report);
    setText($("#health"), name);
    $("#health").className = `state ${tone}`;
    setText($("#server-notice"), meaning);
    $("#server").hidden = !report.stages;
    setText($("#backend"), report.platform ?? "");
    const list = $("#stages");
    const items = (report.stages ?? []).map(stageItem);
    const isSame = items.map((item) => item.textContent).join("") === list.textContent;
    if (!isSame) list.replaceChildren(...items); // Replacing them drops the reader's selection.
  });
}

function stateOf({ status, stages, video_jobs: jobs }) {
  if (status === "down" && jobs?.error && stages.every(({ healthy }) => healthy)) {
    return ["Video jobs are down", "bad", `No video job can start: ${jobs.error}`];
  }
  return STATES[status] ?? NO_ANSWER;
}

function stageState({ healthy, state, replicas }) {
  if (state in SLEEP_STATES) return [SLEEP_STATES[state], ""];
  if (healthy) return ["ready", "good"];
  return replicas.some((replica) => replica.state === "starting") ? ["starting", ""] : ["down", "bad"];
}

function stageItem(stage) {
  const { kind, model, requests, replicas } = stage;
  const [state, tone] = stageState(stage);
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const restarts = replicas.reduce((sum, replica) => sum + replica.restarts, 0);
  const facts = [requests ? count(requests, "request") : "idle"];
  if (replicas.length > 1) facts.push(`${ready} of ${replicas.length} replicas ready`);
  if (restarts) facts.push(count(restarts, "restart"));
  return element(
    "li",
    {},
    element("b", {}, kind),
    element("span", { className: `state ${tone}` }, state),
    element("span", { className: "note" }, model ?? ""),
    element("span", { className: "note" }, facts.join(" · ")),
  );
}
