// Starts the page: opens the stored work, runs each panel, and then watches the server.

import { catchStrayDrops } from "./attachments.js";
import { chat } from "./chat.js";
import { $ } from "./dom.js";
import { clearDrafts, keepForm, openDraft } from "./draft.js";
import { clearStaleErrors } from "./forms.js";
import { showHealth } from "./health.js";
import { showModels } from "./models.js";
import { pictures } from "./pictures.js";
import { openRecords, removeAllRecords } from "./records.js";
import { speak, transcribe } from "./sounds.js";
import { showTabs } from "./tabs.js";
import { talk } from "./talk.js";
import { askForKey } from "./unlock.js";
import { video } from "./video.js";
import { watchServer } from "./watch.js";

const PANELS = { chat, talk, pictures, video, speak, transcribe }; // By the id of its section.

await openRecords();
await openDraft();

const panels = Object.keys(PANELS).map((id) => document.getElementById(id));
for (const panel of panels) {
  keepForm(panel);
  PANELS[panel.id](panel);
}
showHealth();
showModels();
showTabs(panels);
askForKey();
clearStaleErrors();
catchStrayDrops();
watchServer();

$("#clear-all").addEventListener("click", () => {
  if (!confirm("Remove every chat, draft, picture, sound, transcript and video from this browser?")) return;
  for (const panel of panels) {
    panel.querySelector("[name=stop]")?.click();
    panel.querySelector("form").reset();
  }
  clearDrafts();
  removeAllRecords();
});
