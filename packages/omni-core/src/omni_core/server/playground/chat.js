// The Chat panel: its list of chats, and the sending of a message.

import { acceptFiles, attachedTo } from "./attachments.js";
import { answer } from "./chat-answer.js";
import { picturesOf } from "./chat-context.js";
import { showExchanges } from "./chat-log.js";
import { count, setOptions, shorten } from "./dom.js";
import { draft, remember, type } from "./draft.js";
import { onSubmit, showError } from "./forms.js";
import { scrollToEnd } from "./log.js";
import { addRecord, onRecords, recordsOf, removeRecords, updateRecord } from "./records.js";
import { newId } from "./storage.js";
import { offerFor, onServer } from "./watch.js";

const TITLE_LENGTH = 48;

/** Runs the Chat panel. Each of its records is an exchange: a question with its answer. */
export function chat(panel) {
  const form = panel.querySelector("form");
  const log = panel.querySelector(".log");
  const chats = panel.querySelector("select");
  const deleteButton = panel.querySelector("[name=delete]");
  const { message, aloud, stop } = form.elements;
  let chatId = draft.values.chat ?? newId();
  let running = null; // The exchange that this tab is writing.
  let frame = 0;

  const exchanges = () => recordsOf("chat", { chat: chatId });

  function show() {
    const titles = chatTitles();
    deleteButton.hidden = !titles.has(chatId);
    chats.parentNode.hidden = !titles.size;
    if (!titles.has(chatId)) titles.set(chatId, "Empty chat");
    setOptions(chats, [...titles].reverse(), chatId);
    showExchanges(log, exchanges(), running);
  }

  /** Tokens may come faster than the screen is drawn. */
  function showSoon() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(show);
  }

  function open(id) {
    chatId = id;
    remember("chat", id);
    showError(form, null);
    show();
    scrollToEnd(log);
  }

  function startAnother() {
    stop.click();
    open(newId());
    message.focus();
  }

  /** Moves the message and its pictures out of the form, into a new exchange. */
  function takeMessage(offer) {
    const pictures = attachedTo(panel);
    checkPictures(pictures.length, offer);
    if (!message.value.trim() && !pictures.length) throw new Error("Write a message first.");
    const values = { chat: chatId, model: offer.model, question: message.value, answer: "", reasoning: "" };
    const exchange = addRecord("chat", { ...values, writer: draft.id, written: Date.now() });
    for (const { id } of pictures) updateRecord(id, { draft: null, exchange: exchange.id });
    remember("chat", chatId);
    type(message, "");
    return exchange;
  }

  /** Puts a message that got no answer back in the form, to be changed or sent again. */
  function giveBack(exchange) {
    type(message, [exchange.question, message.value].filter(Boolean).join("\n"));
    for (const { id } of picturesOf(exchange)) updateRecord(id, { draft: draft.id, exchange: null });
    removeRecords([exchange]);
  }

  onSubmit(form, async (signal) => {
    const offer = offerFor(panel);
    const earlier = exchanges();
    const exchange = takeMessage(offer);
    running = exchange;
    show();
    scrollToEnd(log);
    log.setAttribute("aria-busy", true);
    try {
      await answer(exchange, earlier, { offer, signal, isAloud: aloud.checked && !aloud.disabled, onText: showSoon });
    } catch (error) {
      const wasDeleted = !recordsOf("chat", { id: exchange.id }).length;
      if (!exchange.answer && !exchange.reasoning && !wasDeleted) giveBack(exchange);
      throw error;
    } finally {
      running = null;
      log.removeAttribute("aria-busy");
      show();
    }
  });

  chats.addEventListener("change", () => open(chats.value));
  panel.querySelector("[name=new]").addEventListener("click", startAnother);
  deleteButton.addEventListener("click", () => {
    if (!confirm("Delete this chat from this browser?")) return;
    removeRecords([...exchanges(), ...exchanges().flatMap(picturesOf)]);
    startAnother();
  });
  panel.addEventListener("shown", () => scrollToEnd(log));
  acceptFiles(panel);
  onRecords("chat", show);
  onRecords("files", show);
  onServer(show); // With time, an answer that another tab has stopped writing counts as cut off.
}

/** Returns each chat's first question by the chat's id, oldest first. */
function chatTitles() {
  const titles = new Map();
  for (const { chat: id, question } of recordsOf("chat")) {
    if (!titles.has(id)) titles.set(id, shorten(question.trim(), TITLE_LENGTH) || "A picture");
  }
  return titles;
}

function checkPictures(number, { model, fields, max_pictures: most }) {
  if (number && !fields.image) throw new Error(`${model} does not see pictures. Remove them, or use a model that does.`);
  if (number > most) throw new Error(`${model} takes at most ${count(most, "picture")}. Remove the others.`);
}
