// Runs a form: which fields it offers, what they hold, and its progress, stop button and error.

import { setText } from "./dom.js";
import { isServing, onServer, poll, server } from "./watch.js";

/** Hides and disables each part marked `data-field` that the model does not take. */
export function offerFields(panel, fields) {
  for (const part of panel.querySelectorAll("[data-field]")) {
    const need = fields[part.dataset.field];
    part.hidden = !need;
    for (const input of part.querySelectorAll("input, textarea")) {
      input.disabled = Boolean(input.closest("[data-field][hidden]"));
      if (input.name === part.dataset.field && input.type !== "file") input.required = need === "required";
    }
    if (need === "required" && part.matches("details")) part.open = true;
  }
}

/** Returns the offered fields that were filled in, so that the rest take the model's defaults. */
export function filledFields(form) {
  const fields = {};
  for (const { name, type, value, disabled } of form.querySelectorAll("textarea, input:not([type=file])")) {
    if (disabled || !value) continue;
    if (name === "seed") fields.seed = BigInt(value);
    else fields[name] = type === "number" ? Number(value) : value;
  }
  return fields;
}

const shownErrors = new Map(); // By form: its error, when that came, and from which run of the server.

/** Shows an error under a form, or with none, takes the last away. */
export function showError(form, error) {
  setText(form.querySelector("[role=alert]"), error?.message ?? "");
  if (error) shownErrors.set(form, { error, time: performance.now(), started: server.offers?.started });
  else shownErrors.delete(form);
}

/** Takes away each error that was about an outage which has ended, or came from an earlier server. */
export function clearStaleErrors() {
  onServer(() => {
    for (const [form, { error, time, started }] of shownErrors) {
      const panel = form.closest("section");
      if (!panel || server.askedAt < time || !isServing(panel)) continue;
      if (!error.isOutage && started === server.offers.started) continue;
      showError(form, null);
      setText(form.querySelector("[role=status]"), "The last request did not finish. You can try again.");
    }
  });
}

/** Runs `work` when the form is sent, one at a time. It is given an abort signal and `report`. */
export function onSubmit(form, work) {
  const submit = form.querySelector("button:not([type])");
  const stop = form.querySelector("[name=stop]");
  const bar = form.querySelector("progress");
  const status = form.querySelector("[role=status]");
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
    showError(form, null);
    report(bar ? "Working" : "");
    try {
      await work(running.signal, report);
      report("");
    } catch (error) {
      const wasStopped = error.name === "AbortError" && running.signal.aborted;
      report(wasStopped ? "Cancelled" : "");
      if (!wasStopped) showError(form, error);
      if (error.isOutage) poll(); // The header must not go on saying that all is well.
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
