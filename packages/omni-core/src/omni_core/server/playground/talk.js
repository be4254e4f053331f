// Live voice. The server decides when a turn starts and ends.

import { Turn, onSubmit, setText } from "./parts.js";
import { Player, RATE } from "./player.js";
import { openSocket, toBase64 } from "./server.js";

/** Runs the Talk panel, which streams the microphone to a live session and plays its answers. */
export function talk(panel) {
  const form = panel.querySelector("form");
  const log = panel.querySelector(".log");
  const meter = panel.querySelector("meter");

  onSubmit(form, async (signal, report) => {
    if (!isSecureContext) {
      throw new Error("A browser gives the microphone only to localhost or HTTPS. Open the page there.");
    }
    const player = new Player();
    const context = new AudioContext();
    let stream, socket;
    try {
      report("Opening the microphone");
      const microphone = await recorder(context);
      stream = await openMicrophone();
      context.createMediaStreamSource(stream).connect(microphone);
      signal.throwIfAborted();
      report("Connecting");
      log.replaceChildren(); // The model remembers nothing of an earlier call.
      socket = openSocket("v1/realtime");
      const conversation = new Conversation(socket, player, panel, report);
      microphone.port.onmessage = ({ data: samples }) => {
        meter.value = Math.max(...samples) / 32767;
        conversation.hear(samples);
      };
      meter.hidden = false;
      await new Promise((resolve, reject) => {
        signal.onabort = resolve;
        socket.onmessage = ({ data }) => conversation.handle(JSON.parse(data));
        socket.onclose = ({ reason }) => reject(new Error(conversation.whyClosed(reason)));
        stream.getTracks()[0].onended = () => reject(new Error("The microphone is gone. Start again."));
      });
    } finally {
      meter.hidden = true;
      socket?.close();
      stream?.getTracks().forEach((track) => track.stop());
      context.close();
      player.close();
    }
  });
}

async function openMicrophone() {
  try {
    // Without echo cancellation, the answer would interrupt itself.
    return await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
  } catch (error) {
    throw new Error(`The microphone did not open (${error.message}). Allow it for this page.`);
  }
}

async function recorder(context) {
  await context.audioWorklet.addModule(new URL("microphone.js", import.meta.url));
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  return new AudioWorkletNode(context, "microphone", { ...mono, processorOptions: { rate: RATE } });
}

/** Shows one live session's events in the panel, and sends it the microphone's sound. */
class Conversation {
  #turns = new Map();
  #early = []; // What is said while the session opens.
  #error = "";

  constructor(socket, player, panel, report) {
    this.socket = socket;
    this.player = player;
    this.log = panel.querySelector(".log");
    this.alert = panel.querySelector("[role=alert]");
    this.report = report;
  }

  hear(samples) {
    if (this.#early) this.#early.push(samples);
    else this.#send("input_audio_buffer.append", { audio: toBase64(samples.buffer) });
  }

  handle(event) {
    this.#error = event.error?.message ?? "";
    if (this.#error) setText(this.alert, this.#error);
    switch (event.type) {
      case "session.created": {
        const early = this.#early;
        this.#early = null;
        early.forEach((samples) => this.hear(samples));
        return this.report("Listening");
      }
      case "input_audio_buffer.speech_started":
        setText(this.alert, "");
        this.#interrupt();
        return this.report("Hearing you");
      case "input_audio_buffer.committed":
        this.#turn(event, "user");
        return this.report("Listening");
      case "conversation.item.input_audio_transcription.completed":
        this.#turn(event, "user").text = event.transcript;
        if (!event.transcript.trim()) this.#turn(event).note("No words were heard");
        return;
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        return this.#turn(event, "assistant").add(event.delta);
      case "response.output_audio.delta":
        this.#turn(event, "assistant");
        return this.player.play(event.delta, event.item_id);
      case "response.done": {
        const { status, status_details: details, output } = event.response;
        if (status === "cancelled") output.forEach(({ id }) => this.#turns.get(id)?.note("Interrupted"));
        if (status === "failed") setText(this.alert, details?.error?.message ?? "The answer failed.");
      }
    }
  }

  whyClosed(reason) {
    return this.#error || reason || "The server closed the connection. Its log has the cause.";
  }

  /** Stops the answer, and tells the model how much was heard, so that it drops the rest. */
  #interrupt() {
    for (const [item_id, audio_end_ms] of this.player.stop()) {
      this.#send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms });
      this.#turns.get(item_id).note("Interrupted");
    }
  }

  #turn({ item_id }, role) {
    if (!this.#turns.has(item_id)) this.#turns.set(item_id, new Turn(this.log, role));
    return this.#turns.get(item_id);
  }

  #send(type, fields) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify({ type, ...fields }));
  }
}
