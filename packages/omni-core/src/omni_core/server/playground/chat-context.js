// Chooses which of a chat's earlier exchanges the model is given, and turns them into messages.

import { recordsOf } from "./records.js";
import { server } from "./watch.js";

const BASE64_GROWTH = 4 / 3;

/** Returns the records of the pictures that were sent with a question. */
export const picturesOf = (exchange) => recordsOf("files", { exchange: exchange.id });

/** The part of a chat that is sent with a new question. */
export class ChatContext {
  #offer;
  #exchange;
  #earlier;

  constructor(exchange, earlier, offer) {
    this.#offer = offer;
    this.#exchange = exchange;
    this.#earlier = earlier.filter(({ answer }) => answer);
    const last = this.#earlier.at(-1);
    const hasSameRoom = last?.model === offer.model && last.room === offer.max_model_len;
    /** How many of the oldest exchanges are left out. What did not fit last time still does not. */
    this.dropped = hasSameRoom ? Math.min(last.dropped ?? 0, this.#earlier.length) : 0;
    if (!offer.reads_history) this.dropped = this.#earlier.length;
    while (this.#kept.length && this.#hasTooManyPictures()) this.dropped += 1;
  }

  get #kept() {
    return this.#earlier.slice(this.dropped);
  }

  /** Whether an earlier question has a picture that this model cannot be shown. */
  get hidesPictures() {
    return !this.#offer.sees_earlier_pictures && this.#kept.some((exchange) => picturesOf(exchange).length);
  }

  /** Leaves out the older half, which makes room for several turns. Returns false if none is left. */
  shorten() {
    const more = Math.ceil(this.#kept.length / 2);
    this.dropped += more;
    return more > 0;
  }

  async messages() {
    const messages = [];
    for (const exchange of this.#kept) {
      messages.push(await this.#question(exchange), { role: "assistant", content: exchange.answer });
    }
    return [...messages, await this.#question(this.#exchange)];
  }

  #shownPictures(exchange) {
    const isShown = exchange === this.#exchange || this.#offer.sees_earlier_pictures;
    return isShown ? picturesOf(exchange).map(({ file }) => file) : [];
  }

  #hasTooManyPictures() {
    const files = [...this.#kept, this.#exchange].flatMap((exchange) => this.#shownPictures(exchange));
    const bytes = BASE64_GROWTH * files.reduce((sum, { size }) => sum + size, 0);
    return files.length > this.#offer.max_pictures || bytes > server.offers.max_body_size;
  }

  async #question(exchange) {
    const urls = await Promise.all(this.#shownPictures(exchange).map(dataUrl));
    if (!urls.length) return { role: "user", content: exchange.question || "(A picture)" };
    const content = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    if (exchange.question) content.push({ type: "text", text: exchange.question });
    return { role: "user", content };
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`The browser has lost ${file.name}. Start a new chat.`));
    reader.readAsDataURL(file);
  });
}
