// The files in a form, which are chosen, pasted or dropped. They are records, so they outlast a reload.

import { element, linkButton, mebibytes, showList } from "./dom.js";
import { draft } from "./draft.js";
import { showError } from "./forms.js";
import { addRecord, onRecords, recordsOf, removeRecords } from "./records.js";
import { offerFor, server } from "./watch.js";

/** Returns the records of the files that are waiting in a panel's form. */
export const attachedTo = (panel) => recordsOf("files", { draft: draft.id, panel: panel.id });

/** Returns the file of a form that takes one, unless the model takes none. */
export const attachedFile = (panel) => (fileInput(panel).disabled ? undefined : attachedTo(panel)[0]?.file);

const fileInput = (panel) => panel.querySelector("input[type=file]");

/** Lets a panel take files. Unless its input has `multiple`, each file replaces the last. */
export function acceptFiles(panel) {
  const form = panel.querySelector("form");
  const input = fileInput(panel);
  const takesPictures = input.accept === "image/*";

  async function attach(file) {
    const limit = server.offers.max_body_size;
    if (input.disabled || !offerFor(panel)) throw new Error("This model takes no such file.");
    if (file.size > limit) {
      throw new Error(`${file.name} is over this server's --max-body-size of ${mebibytes(limit)}. Use a smaller file.`);
    }
    if (takesPictures && file.type && !file.type.startsWith("image/")) {
      throw new Error(`${file.name} is not a picture. Use a file such as a PNG or a JPEG.`);
    }
    // The browser's own File is only a path, whose content may change or go.
    const copy = new File([await file.arrayBuffer()], file.name, { type: file.type });
    if (!input.multiple) removeRecords(attachedTo(panel));
    addRecord("files", { draft: draft.id, panel: panel.id, file: copy });
    input.closest("details")?.setAttribute("open", "");
  }

  async function attachAll(files) {
    showError(form, null);
    if (files.length > 1 && !input.multiple) return showError(form, new Error("Give one file at a time."));
    for (const file of files) await attach(file).catch((error) => showError(form, error));
  }

  input.addEventListener("change", async () => {
    await attachAll([...input.files]);
    input.value = ""; // Otherwise the same file could not be chosen again.
  });
  panel.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    if (!files.length || types.includes("text/plain")) return; // Office programs copy text with a picture of it.
    event.preventDefault();
    attachAll([...files]);
  });
  panel.addEventListener("drop", ({ dataTransfer: { files } }) => files.length && attachAll([...files]));

  function show() {
    showList(panel.querySelector(".attached"), attachedTo(panel), (record) => chip(record, takesPictures));
  }

  onRecords("files", show);
  show();
  if (attachedTo(panel).length) input.closest("details")?.setAttribute("open", "");
}

/** Keeps a file that is dropped anywhere from replacing the page. */
export function catchStrayDrops() {
  for (const name of ["dragover", "drop"]) {
    addEventListener(name, (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
  }
}

function chip(record, isPicture) {
  const { name } = record.file;
  const remove = linkButton("Remove", `Remove ${name}`, () => removeRecords([record]));
  const item = element("li", {}, element("span", {}, name), remove);
  if (isPicture) item.prepend(element("img", { src: URL.createObjectURL(record.file), alt: "" }));
  return item;
}
