// One live session: sends it the microphone's sound, plays its answers, and records its turns.

import { showError } from "./forms.js";
import { addRecord, updateRecord } from "./records.js";
import { RequestError, refusal, toBase64 } from "./server.js";
import { newId } from "./storage.js";

export class Call {
  #id = newId();
  #turns = new Map(); // The records, by the id of the session's item.
  #early = []; // What is said while the session opens.
  #error = null;

  constructor({ socket, player, form, model, report }) {
    Object.assign(this, { socket, player, form, model, report });
  }

  hear(samples) {
    if (this.#early) this.#early.push(samples);
    else this.#send("input_audio_buffer.append", { audio: toBase64(samples.buffer) });
  }

  handle(event) {
    this.#error = event.error ? refusal(event.error) : null;
    if (this.#error) showError(this.form, this.#error);
    switch (event.type) {
      case "session.created": {
        const early = this.#early;
        this.#early = null;
        early.forEach((samples) => this.hear(samples));
        return this.report("Listening");
      }
      case "input_audio_buffer.speech_started":
        showError(this.form, null);
        this.#interrupt();
        return this.report("Hearing you");
      case "input_audio_buffer.committed":
        this.#turn(event, "user");
        return this.report("Listening");
      case "conversation.item.input_audio_transcription.completed": {
        const note = event.transcript.trim() ? "" : "No words were heard";
        return updateRecord(this.#turn(event, "user").id, { text: event.transcript, note, isWhole: true });
      }
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta": {
        const { id, text } = this.#turn(event, "assistant");
        return updateRecord(id, { text: text + event.delta });
      }
      case "response.output_audio.delta":
        this.#turn(event, "assistant");
        return this.player.play(event.delta, event.item_id);
      case "response.done":
        return this.#finish(event.response);
    }
  }

  /** Returns the error to show for a connection that the server closed. */
  whyClosed(reason) {
    return this.#error ?? new RequestError(reason || "The connection to the server was lost.", { isOutage: true });
  }

  /** Marks the turns that the end of the call has cut off. */
  end() {
    for (const { id, isWhole } of this.#turns.values()) {
      if (!isWhole) updateRecord(id, { note: "Cut off" });
    }
  }

  #finish({ status, status_details: details, output }) {
    const note = { cancelled: "Interrupted", failed: "Cut off", incomplete: "Reached the length limit" }[status];
    for (const item of output) {
      const turn = this.#turns.get(item.id);
      if (turn) updateRecord(turn.id, { isWhole: true, note: note ?? turn.note });
    }
    if (status === "failed") showError(this.form, refusal({ message: "The answer failed.", ...details?.error }));
  }

  /** Stops the answer, and tells the model how much was heard, so that it drops the rest. */
  #interrupt() {
    for (const [item_id, audio_end_ms] of this.player.stop()) {
      this.#send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms });
      updateRecord(this.#turns.get(item_id).id, { note: "Interrupted" });
    }
  }

  #turn({ item_id }, role) {
    if (!this.#turns.has(item_id)) {
      const turn = { call: this.#id, model: this.model, role, text: "", note: "", isFirst: !this.#turns.size };
      this.#turns.set(item_id, addRecord("talk", turn));
    }
    return this.#turns.get(item_id);
  }

  #send(type, fields) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify({ type, ...fields }));
  }
}
