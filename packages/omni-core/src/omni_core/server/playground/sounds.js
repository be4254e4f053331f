// The Speak and Transcribe panels, which turn a text into a sound and a sound into a text.

import { acceptFiles, attachedFile } from "./attachments.js";
import { element } from "./dom.js";
import { onSubmit } from "./forms.js";
import { addRecord } from "./records.js";
import { caption, mediaFigure, play, removeButton, showResults } from "./results.js";
import { blob, json, multipart } from "./server.js";
import { offerFor } from "./watch.js";

/** Runs the Speak panel, which reads a text aloud. */
export function speak(panel) {
  const form = panel.querySelector("form");
  const properties = { controls: true, preload: "metadata", ariaLabel: "The speech" };
  showResults(panel, (record) => mediaFigure(record, "audio", properties, "speech.wav"));
  onSubmit(form, async (signal) => {
    const { model } = offerFor(panel);
    const prompt = form.elements.input.value;
    const body = { model, input: prompt, voice: "alloy", response_format: "wav" }; // The stage's default voice.
    const file = await blob("v1/audio/speech", { body, signal });
    play(panel, addRecord("speak", { model, prompt, file }));
  });
}

/** Runs the Transcribe panel, which writes down a recording. */
export function transcribe(panel) {
  acceptFiles(panel);
  showResults(panel, (record) => {
    const words = element("p", {}, record.text.trim() || "No words were heard.");
    return element("figure", {}, words, caption(record, removeButton(record)));
  });
  onSubmit(panel.querySelector("form"), async (signal) => {
    const { model } = offerFor(panel);
    const file = attachedFile(panel);
    if (!file) throw new Error("Choose a recording first.");
    const { text } = await json("v1/audio/transcriptions", { body: multipart({ model, file }), signal });
    addRecord("transcribe", { model, prompt: file.name, text });
  });
}
