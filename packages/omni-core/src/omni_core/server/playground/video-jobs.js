// Follows the video jobs in this browser's records, until each has failed or its clip is stored.

import { addRecord, recordsOf, removeRecords, updateRecord } from "./records.js";
import { blob, call, json, polling } from "./server.js";
import { server } from "./watch.js";

const POLL_MS = 500;
const WAITING = { text: "Waiting for the server" };

const progress = new Map(); // By job. It is not stored, since the server knows it.
const missingFrom = new Map(); // By job, the run of the server that did not have it.

const pathOf = ({ id }) => `v1/videos/${encodeURIComponent(id)}`;

export const servesVideo = () => server.offers.models.some(({ panels }) => panels.video);

/** Returns whether the running server lacks a job. A later one may have it again. */
export function isMissing({ id }) {
  return Boolean(server.offers) && (!servesVideo() || missingFrom.get(id) === server.offers.started);
}

export const isFinished = (record) => Boolean(record.file || record.error) || isMissing(record);

/** Returns an unfinished job's `text`, and its `fraction` if that is known. */
export const progressOf = ({ id }) => progress.get(id) ?? WAITING;

/** Adds one of the server's jobs to this browser's records, and returns its record. */
export function followJob({ id, model, prompt, seed }) {
  progress.set(id, { text: "Queued" });
  return addRecord("video", { id, model, prompt, seed });
}

/** Stops a job on the server, and forgets it. */
export async function cancelJob(record) {
  try {
    await call(pathOf(record), { method: "DELETE" });
  } catch (error) {
    if (error.code !== "video_not_found") throw error;
  }
  removeRecords([record]);
}

/** Polls the unfinished jobs for as long as the page is open. */
export async function followJobs(listeners) {
  for (const record of recordsOf("video")) {
    if (!isFinished(record)) await check(record, listeners.onVideo);
  }
  listeners.onProgress();
  setTimeout(followJobs, POLL_MS, listeners);
}

async function check(record, onVideo) {
  const { id } = record;
  if (!server.report.stages) {
    progress.set(id, WAITING);
    return;
  }
  const { started } = server.offers;
  try {
    const job = await json(pathOf(record), polling());
    const notices = job.notices?.map(({ message }) => message);
    if (job.status === "failed") {
      updateRecord(id, { error: job.error.message });
    } else if (job.status === "completed") {
      updateRecord(id, { file: await blob(`${pathOf(record)}/content`), notices });
      onVideo(record);
    } else if (job.status === "queued") {
      progress.set(id, { text: notices?.join(" ") ?? "Queued" });
    } else {
      progress.set(id, { text: `${job.progress}%`, fraction: job.progress / 100 });
    }
  } catch (error) {
    if (error.code === "video_not_found") missingFrom.set(id, started);
    progress.set(id, error.isOutage ? WAITING : { text: error.message });
  }
}
