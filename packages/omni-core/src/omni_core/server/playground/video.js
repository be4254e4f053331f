// The Video panel, which queues jobs and lists them, running or finished.

import { acceptFiles, attachedFile } from "./attachments.js";
import { element, linkButton, setText, showList } from "./dom.js";
import { filledFields, onSubmit, showError } from "./forms.js";
import { onRecords, recordsOf } from "./records.js";
import { caption, mediaFigure, nameOf, play, removeButton, showResults } from "./results.js";
import { json, multipart, polling } from "./server.js";
import { cancelJob, followJob, followJobs, isFinished, isMissing, progressOf, servesVideo } from "./video-jobs.js";
import { offerFor, onServer, server } from "./watch.js";

const LISTED_JOBS = 100; // The most that the server gives at once.

/** Runs the Video panel. */
export function video(panel) {
  const form = panel.querySelector("form");
  const madeHere = new Set();

  function update(node, record) {
    const view = viewOf(record);
    if (node.dataset.view !== view.name) node.replaceChildren(view(record, form));
    node.dataset.view = view.name;
    if (view !== runningJob) return;
    const { text, fraction } = progressOf(record);
    setText(node.querySelector("p"), text);
    if (fraction === undefined) node.querySelector("progress").removeAttribute("value");
    else node.querySelector("progress").value = fraction;
  }

  const show = showResults(panel, () => element("div"), { update, isFinished });
  followJobs({ onProgress: show, onVideo: (record) => madeHere.has(record.id) && play(panel, record) });
  offerOtherJobs(panel);
  acceptFiles(panel);
  onSubmit(form, async () => {
    const request = { model: offerFor(panel).model, ...filledFields(form) };
    const firstFrame = attachedFile(panel);
    const body = firstFrame ? multipart({ ...request, input_reference: firstFrame }) : request;
    madeHere.add(followJob(await json("v1/videos", { body })).id);
  });
}

function viewOf(record) {
  if (record.file) return clip;
  return record.error || isMissing(record) ? endedJob : runningJob;
}

function clip(record) {
  const properties = { controls: true, playsInline: true, preload: "metadata", ariaLabel: "The video" };
  return mediaFigure(record, "video", properties, `video-${record.seed}.mp4`);
}

function runningJob(record, form) {
  const cancel = linkButton("Cancel", `Cancel: ${nameOf(record)}`, () => {
    cancelJob(record).catch((error) => showError(form, error));
  });
  const state = element("div", { className: "job" }, element("p"), element("progress", { ariaLabel: "Progress" }));
  return element("figure", {}, state, caption(record, cancel));
}

function endedJob(record) {
  const text = record.error
    ? `This video failed: ${record.error}`
    : "This server does not have the job. It was deleted, has expired, or belongs to another model's server.";
  const state = element("div", { className: "job" }, element("p", {}, text));
  return element("figure", {}, state, caption(record, removeButton(record)));
}

/**
 * Lists the server's jobs that this browser does not follow. They may be other people's, and a
 * download starts a job's time to live, so each is fetched only when the user asks.
 */
function offerOtherJobs(panel) {
  const details = panel.querySelector(".other-jobs");
  let jobs = [];
  let listedRun = null;

  function show() {
    const followed = new Set(recordsOf("video").map(({ id }) => id));
    const others = jobs.filter(({ id }) => !followed.has(id));
    details.hidden = !others.length;
    setText(details.firstElementChild, `Other jobs on this server (${others.length})`);
    showList(details.querySelector("ul"), others, (job) => {
      const add = linkButton("Show here", `Show here: ${nameOf(job)}`, () => followJob(job));
      return element("li", {}, element("span", {}, nameOf(job)), add);
    });
  }

  async function list() {
    if (!server.report.stages) return;
    listedRun = server.offers.started;
    try {
      jobs = servesVideo() ? (await json(`v1/videos?limit=${LISTED_JOBS}`, polling())).data : [];
    } catch {
      listedRun = null; // The next poll tries again.
    }
    show();
  }

  // A job whose request lost its answer is on the server all the same, so an outage calls for a new list.
  onServer(() => {
    if (!server.report.stages) listedRun = null;
    else if (listedRun !== server.offers.started) list();
  });
  onRecords("video", () => {
    const followed = new Set(recordsOf("video").map(({ id }) => id));
    jobs = jobs.filter(({ id }) => !followed.has(id)); // So one that is then cancelled does not come back.
    show();
  });
  panel.addEventListener("shown", list);
  details.addEventListener("toggle", list);
}
