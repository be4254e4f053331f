// Plays 16-bit mono PCM as it arrives, and knows how much of it has been heard.

import { fromBase64 } from "./server.js";

export const RATE = 24000;
const LEAD_SECONDS = 0.05; // A piece that starts late would overlap the next.

export class Player {
  #context = new AudioContext({ sampleRate: RATE });
  #playing = new Set();
  #queuedSeconds = new Map(); // For each item.
  #end = 0;
  #ended = Promise.resolve();

  /** Queues a piece of sound after the last. `item` names the answer that the sound belongs to. */
  play(base64, item) {
    const samples = new Int16Array(fromBase64(base64).buffer);
    if (!samples.length) return;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    const start = Math.max(this.#end, this.#context.currentTime + LEAD_SECONDS);
    const piece = { source, item, start, offset: this.#queuedSeconds.get(item) ?? 0 };
    this.#end = start + buffer.duration;
    this.#queuedSeconds.set(item, piece.offset + buffer.duration);
    this.#playing.add(piece);
    this.#ended = new Promise((resolve) => {
      source.onended = () => resolve(this.#playing.delete(piece));
    });
    source.connect(this.#context.destination);
    source.start(start);
  }

  /** Resolves when all that was given has been played, or stopped. */
  finished() {
    return this.#ended;
  }

  /** Returns, for each item that this cuts short, the milliseconds of it that were played. */
  stop() {
    const heard = new Map();
    for (const { source, item, start, offset } of this.#playing) {
      const played = Math.max(0, this.#context.currentTime - start);
      if (!heard.has(item) && played < source.buffer.duration) {
        heard.set(item, Math.floor(1000 * (offset + played)));
      }
      source.stop();
      source.onended();
    }
    this.#end = 0;
    return heard;
  }

  close() {
    this.stop();
    this.#context.close();
  }
}
