// What the panels share. Text reaches the page only as text nodes, never as markup.

const FOLLOW_PIXELS = 40; // A log that is this near its end follows new text.

/** Returns a new element with these properties and children. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Sets a node's text only if it differs, since a screen reader would repeat it. */
export function setText(node, text) {
  if (node && node.textContent !== text) node.textContent = text;
}

/** Runs `work` when the form is sent, one at a time, and shows its progress, stop button and error. */
export function onSubmit(form, work) {
  const submit = form.querySelector("button:not([type])");
  const stop = form.querySelector("[name=stop]");
  const bar = form.querySelector("progress");
  const status = form.querySelector("[role=status]");
  const alert = form.querySelector("[role=alert]");
  let running = null;

  function report(text, fraction) {
    setText(status, text);
    if (fraction === undefined) bar?.removeAttribute("value");
    else bar.value = fraction;
  }

  function setRunning(controller) {
    running = controller;
    submit.setAttribute("aria-disabled", Boolean(running)); // `disabled` would drop the focus.
    if (document.activeElement === stop) submit.focus();
    for (const control of [stop, bar]) control?.toggleAttribute("hidden", !running);
  }

  stop?.addEventListener("click", () => running?.abort());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    setRunning(new AbortController());
    setText(alert, "");
    try {
      await work(running.signal, report);
      report("");
    } catch (error) {
      const wasStopped = error.name === "AbortError" && running.signal.aborted;
      report(wasStopped ? "Cancelled" : "");
      if (!wasStopped) setText(alert, error.message);
    } finally {
      setRunning(null);
    }
  });
  form.querySelector("textarea")?.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
}

/** One side's turn in a conversation. The log follows it, unless the reader has scrolled up. */
export class Turn {
  #log;
  #words = element("p");
  #note = element("small");

  constructor(log, role, text = "") {
    const name = element("b", {}, role === "user" ? "You" : "Model");
    this.#log = log;
    this.#words.textContent = text;
    this.node = element("div", { className: `turn ${role}` }, name, this.#words, this.#note);
    log.append(this.node);
    log.scrollTop = log.scrollHeight;
  }

  get text() {
    return this.#words.textContent;
  }

  set text(text) {
    this.#following(() => this.#words.replaceChildren(text));
  }

  add(text) {
    if (text) this.#following(() => this.#words.append(text));
  }

  note(text) {
    this.#following(() => setText(this.#note, text));
  }

  #following(change) {
    const log = this.#log;
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
    change();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
}
