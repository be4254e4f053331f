// Streams the answer to one question into its exchange, and reads it aloud on request.

import { ChatContext } from "./chat-context.js";
import { Player } from "./player.js";
import { updateRecord } from "./records.js";
import { cutOff, events } from "./server.js";

const SAVE_MS = 500;
const ALOUD = { modalities: ["text", "audio"], audio: { voice: "alloy", format: "pcm16" } };
const TOO_LONG = ["context_length_exceeded", "request_too_large"];
const FAIR_SHARE = 1 / 4; // An answer is asked for again if the earlier turns left it less of the context.

/** Fills in an exchange's answer, and last of all its `ending`. It throws unless the answer ended. */
export async function answer(exchange, earlier, { offer, signal, isAloud, onText }) {
  const context = new ChatContext(exchange, earlier, offer);
  const player = isAloud ? new Player() : null;
  // The time of the last save tells other tabs that the answer is still being written.
  const save = () => updateRecord(exchange.id, Object.assign(exchange, { written: Date.now() }));
  const saving = setInterval(save, SAVE_MS);
  addEventListener("beforeunload", save);
  signal.addEventListener("abort", () => player?.stop());

  /** Asks once, and returns false if it should be asked again with fewer earlier turns. */
  async function ask() {
    const { dropped, hidesPictures } = context;
    Object.assign(exchange, { answer: "", reasoning: "", room: offer.max_model_len, dropped, hidesPictures });
    player?.stop();
    const messages = await context.messages();
    const body = { model: offer.model, messages, stream: true, stream_options: { include_usage: true } };
    let ending, usage;
    for await (const event of events("v1/chat/completions", { body: player ? { ...body, ...ALOUD } : body, signal })) {
      const { delta = {}, finish_reason: reason } = event.choices[0] ?? {};
      exchange.reasoning += delta.reasoning_content ?? "";
      exchange.answer += delta.content ?? delta.audio?.transcript ?? "";
      if (delta.audio?.data) player.play(delta.audio.data);
      if (event.notices) exchange.notices = event.notices.map(({ message }) => message);
      ending ??= reason;
      usage = event.usage ?? usage;
      onText();
    }
    if (!ending) throw cutOff();
    if (ending === "length" && wasCrowdedOut(usage, offer.max_model_len) && context.shorten()) return false;
    exchange.ending = ending;
    return true;
  }

  function shortenOrThrow(error) {
    if (!TOO_LONG.includes(error.code) || !context.shorten()) throw error;
    return false;
  }

  try {
    let isAnswered = false;
    while (!isAnswered) isAnswered = await ask().catch(shortenOrThrow);
    save();
    await player?.finished();
  } catch (error) {
    exchange.ending = signal.aborted ? "stopped" : "cut off";
    throw error;
  } finally {
    clearInterval(saving);
    removeEventListener("beforeunload", save);
    player?.close();
    save();
  }
}

function wasCrowdedOut(usage, room) {
  return Boolean(usage && room) && usage.total_tokens >= room && usage.completion_tokens < FAIR_SHARE * room;
}
