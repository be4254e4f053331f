// The Pictures panel, which makes or edits pictures, and shows each step and preview.

import { acceptFiles, attachedFile } from "./attachments.js";
import { element, showList } from "./dom.js";
import { filledFields, onSubmit } from "./forms.js";
import { addRecord } from "./records.js";
import { mediaFigure, showResults } from "./results.js";
import { cutOff, events, fromBase64, multipart } from "./server.js";
import { offerFor } from "./watch.js";

/** Runs the Pictures panel. */
export function pictures(panel) {
  const form = panel.querySelector("form");
  acceptFiles(panel);
  showResults(panel, (record) => {
    const properties = { alt: record.prompt ?? "The model's picture", loading: "lazy" };
    return mediaFigure(record, "img", properties, `picture-${record.seed}.png`);
  });

  onSubmit(form, async (signal, report) => {
    const { model } = offerFor(panel);
    const request = { model, ...filledFields(form), stream: true, progress: true };
    const image = attachedFile(panel);
    if (!image) delete request.strength; // It is only for an edit, but its field keeps its value.
    const [path, body] = image ? ["edits", multipart({ ...request, image })] : ["generations", request];
    const previews = new Map(); // By sample.
    const showPreviews = () => showList(panel.querySelector(".previews"), [...previews.values()], previewFigure);
    let missing = request.n ?? 1;
    try {
      for await (const event of events(`v1/images/${path}`, { body, signal })) {
        if (event.total) report(`Step ${event.step} of ${event.total}`, event.step / event.total);
        if (!event.b64_json) continue;
        const file = new Blob([fromBase64(event.b64_json)], { type: "image/png" });
        if (event.type.endsWith(".completed")) {
          const notices = event.notices?.map(({ message }) => message);
          addRecord("pictures", { model, prompt: request.prompt, seed: event.seed, file, notices });
          previews.delete(event.index);
          missing -= 1;
        } else {
          previews.set(event.index, { id: `${event.index}.${event.partial_image_index}`, file });
        }
        showPreviews();
      }
    } finally {
      previews.clear();
      showPreviews();
    }
    if (missing > 0) throw cutOff();
  });
}

function previewFigure({ file }) {
  const preview = element("img", { src: URL.createObjectURL(file), alt: "A preview of the picture" });
  return element("figure", {}, preview, element("figcaption", {}, "Preview"));
}
