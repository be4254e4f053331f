// The panels that turn one form into one result: pictures, video, speech and transcription.

import { element, onSubmit } from "./parts.js";
import { call, events, fromBase64, json } from "./server.js";

const POLL_MS = 500;
const KEPT_RESULTS = 12;

/** Runs the Pictures panel, which makes or edits a picture and shows each step and preview. */
export function pictures(panel, model) {
  onGenerate(panel, model, async (fields, signal, report) => {
    const request = { ...fields, stream: true, progress: true };
    const [path, body] = fields.image ? ["edits", multipart(request)] : ["generations", request];
    const preview = element("img", { alt: "A preview of the picture" });
    const previewFigure = element("figure", {}, preview, element("figcaption", {}, "Preview"));
    try {
      for await (const event of events(`v1/images/${path}`, { body, signal })) {
        if (event.total) report(`Step ${event.step} of ${event.total}`, event.step / event.total);
        if (!event.b64_json) continue;
        const file = new Blob([fromBase64(event.b64_json)], { type: "image/png" });
        if (event.type.endsWith(".completed")) {
          const picture = element("img", { alt: fields.prompt ?? "The model's picture" });
          return figure(picture, file, "picture.png", fields.prompt, event.seed);
        }
        const earlier = preview.src;
        preview.src = URL.createObjectURL(file);
        URL.revokeObjectURL(earlier);
        panel.querySelector(".results").prepend(previewFigure);
      }
    } finally {
      previewFigure.remove();
      preview.decode().catch(() => {}).then(() => URL.revokeObjectURL(preview.src)); // It may still be loading.
    }
    throw new Error("The answer ended without a picture. Try again.");
  });
}

/** Runs the Video panel, which queues a job and polls it. */
export function video(panel, model) {
  onGenerate(panel, model, async (fields, signal, report) => {
    let job = await json("v1/videos", { body: multipart(fields) }); // Not aborted: cancelling needs its id.
    const path = `v1/videos/${encodeURIComponent(job.id)}`;
    while (job.status !== "completed") {
      if (job.status === "failed") throw new Error(job.error.message);
      if (job.status === "queued") report("Queued");
      else report(`${job.progress}%`, job.progress / 100);
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      if (signal.aborted) await call(path, { method: "DELETE" });
      signal.throwIfAborted();
      job = await json(path);
    }
    const file = await (await call(`${path}/content`, { signal })).blob();
    const player = element("video", { controls: true, autoplay: true, playsInline: true, ariaLabel: "The video" });
    return figure(player, file, "video.mp4", fields.prompt, job.seed);
  });
}

/** Runs the Speak panel, which reads a text aloud. */
export function speak(panel, model) {
  onGenerate(panel, model, async (fields, signal) => {
    const body = { ...fields, voice: "alloy", response_format: "wav" }; // The stage's default voice.
    const file = await (await call("v1/audio/speech", { body, signal })).blob();
    const player = element("audio", { controls: true, autoplay: true, ariaLabel: "The speech" });
    return figure(player, file, "speech.wav", fields.input);
  });
}

/** Runs the Transcribe panel, which writes down an uploaded recording. */
export function transcribe(panel, model) {
  onGenerate(panel, model, async (fields, signal) => {
    const { text } = await json("v1/audio/transcriptions", { body: multipart(fields), signal });
    const name = element("figcaption", {}, fields.file.name);
    return element("figure", {}, element("p", {}, text.trim() || "No words were heard."), name);
  });
}

/**
 * Calls `make` when the panel's form is sent, and shows the element that it returns.
 * It gets only the fields that were filled in, so that the rest take the model's defaults.
 */
function onGenerate(panel, model, make) {
  const form = panel.querySelector("form");
  const results = panel.querySelector(".results");
  form.querySelector("[name=remove]")?.addEventListener("click", () => {
    for (const input of form.querySelectorAll("details input")) input.value = "";
  });
  onSubmit(form, async (signal, report) => {
    const fields = { model: model.id };
    for (const { name, type, value, files } of form.querySelectorAll("input, textarea")) {
      if (value) fields[name] = files?.[0] ?? (type === "number" ? Number(value) : value);
    }
    report("Working");
    results.prepend(await make(fields, signal, report));
    for (const old of [...results.children].slice(KEPT_RESULTS)) {
      URL.revokeObjectURL(old.firstChild.src);
      old.remove();
    }
  });
}

function multipart(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return body;
}

/** Returns a result's figure: `media` showing `file`, over a caption with a link to save it. */
function figure(media, file, name, prompt, seed) {
  media.src = URL.createObjectURL(file);
  const save = element("a", { href: media.src, download: name }, "Save");
  const caption = element("figcaption");
  if (prompt) caption.append(`${prompt} · `);
  if (seed !== undefined) caption.append(`seed ${seed} · `);
  caption.append(save);
  return element("figure", {}, media, caption);
}
