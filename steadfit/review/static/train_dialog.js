// The Train button and its dialog: the log of `dvc repro`, then the output of `steadfit compare`.

import { enqueueRequest, eventBus, fetchJson } from "./client.js";
import { findElement } from "./dom.js";

const TITLE_BY_STATUS = {
  running: "Training with dvc repro…",
  finished: "Trained. reports/report.html has the results.",
  failed: "dvc repro failed",
};
const POLL_INTERVAL_MS = 500;

const dialog = findElement("#training");
const logElement = findElement("#log");
let isRunning = false;

/** Render the status of the pipeline run, and keep polling it while it is running. */
async function pollPipelineStatus() {
  const { status, log, comparison } = await fetchJson("train");
  const wasRunning = isRunning;
  isRunning = status === "running";
  findElement("#train").textContent = isRunning ? "Training…" : "Train";
  if (status === "idle") return;

  dialog.querySelector("h2").textContent = TITLE_BY_STATUS[status];
  dialog.querySelector("p").hidden = !isRunning;
  Object.assign(findElement("#comparison"), { textContent: comparison, hidden: !comparison });
  logElement.textContent = log;
  if (wasRunning && !isRunning) {
    if (!dialog.open) dialog.showModal();
    eventBus.dispatchEvent(new Event("modelchange")); // the audit may have reported new issues
  }
  logElement.scrollTop = logElement.scrollHeight;
  if (isRunning) setTimeout(pollPipelineStatus, POLL_INTERVAL_MS);
}

findElement("#train").onclick = async ({ currentTarget }) => {
  currentTarget.blur();
  if (!isRunning) {
    await enqueueRequest(() => fetchJson("train", {}));
    await pollPipelineStatus();
  }
  if (!dialog.open) dialog.showModal();
};

pollPipelineStatus();
