// Shows a chat's exchanges: each question with its pictures, and each answer with its reasoning.

import { picturesOf } from "./chat-context.js";
import { count, element, setText, showList } from "./dom.js";
import { draft } from "./draft.js";
import { fillTurn, following, turnElement } from "./log.js";

const SILENT_MS = 5000; // After this long with no save, the tab that was writing an answer is gone.
const CUT_OFF = "Cut off: this answer is incomplete.";
const ENDINGS = { length: "Reached the length limit.", stopped: "Stopped.", "cut off": CUT_OFF };

/** Brings a log up to date. `running` is the exchange that this tab is writing, if there is one. */
export function showExchanges(log, exchanges, running) {
  following(log, () => showList(log, exchanges, create, (node, exchange) => fill(node, exchange, running)));
}

function create({ model }) {
  const question = turnElement("user", "You");
  const answer = turnElement("assistant", model);
  const reasoning = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), element("div"));
  question.firstChild.after(element("div", { className: "pictures" }));
  answer.firstChild.after(reasoning);
  return element("div", { className: "exchange" }, question, answer);
}

function fill(node, exchange, running) {
  const [question, answer] = node.children;
  const isOwn = exchange.id === running?.id;
  const isElsewhere = !exchange.ending && exchange.writer !== draft.id && Date.now() - exchange.written < SILENT_MS;
  const ending = exchange.ending ?? (isOwn || isElsewhere ? null : "cut off");
  fillTurn(question, exchange.question, "");
  showList(question.querySelector(".pictures"), picturesOf(exchange), picture);
  fillTurn(answer, exchange.answer.trimStart(), notes(exchange, ending, isElsewhere).join(" "));
  answer.classList.toggle("waiting", !ending);
  answer.classList.toggle("cut-off", ending === "cut off");
  const reasoning = answer.querySelector(".reasoning");
  reasoning.hidden = !exchange.reasoning.trim();
  setText(reasoning.lastChild, exchange.reasoning.trimStart());
}

function picture({ file }) {
  return element("div", {}, element("img", { src: URL.createObjectURL(file), alt: file.name }));
}

function notes({ answer, dropped, hidesPictures, notices = [] }, ending, isElsewhere) {
  const lines = [...notices];
  if (isElsewhere) lines.push("Another tab is writing this answer.");
  if (ending in ENDINGS) lines.push(ENDINGS[ending]);
  else if (ending && !answer) lines.push("The model wrote no answer.");
  if (dropped) lines.push(`To fit the model's context, the first ${count(dropped * 2, "turn")} of this chat were left out.`);
  if (hidesPictures) lines.push("This model was not shown the chat's earlier pictures.");
  return lines;
}
