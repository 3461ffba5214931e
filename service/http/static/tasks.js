// Runs asynchronous tasks, shows their progress and errors, and retries the failed ones.

import {setApiKey} from "./api.js";
import {getElement} from "./dom.js";
import {PageError} from "./errors.js";

const runningTasks = new Map();  // key -> {label, controller}
const failedTasks = new Map();  // key -> {error, retry}

export function isTaskRunning(key) {
  return runningTasks.has(key);
}

/**
 * Calls `run(signal)`, and shows `label` until it settles. A running task with the same `key` is aborted, so that a
 * late response never replaces a newer one.
 */
export async function runTask(key, label, run) {
  const controller = new AbortController();
  runningTasks.get(key)?.controller.abort();
  runningTasks.set(key, {label, controller});
  failedTasks.delete(key);
  renderTasks();
  try {
    await run(controller.signal);
  } catch (error) {
    if (controller.signal.aborted) return;
    failedTasks.set(key, {error: convertToPageError(error), retry: () => runTask(key, label, run)});
  }
  if (controller.signal.aborted) return;
  runningTasks.delete(key);
  renderTasks();
}

export function clearFailedTasks() {
  failedTasks.clear();
  renderTasks();
}

/** Shows `text` until the user dismisses it. An empty string hides the current notice. */
export function showNotice(text) {
  getElement("notice").textContent = text;
}

function convertToPageError(error) {
  if (error instanceof PageError) return error;
  reportError(error);
  return new PageError(`The page failed unexpectedly: ${error.message}`, "retry");
}

function retryFailedTasks() {
  for (const {retry} of [...failedTasks.values()]) retry();
}

function renderTasks() {
  const error = [...failedTasks.values()].at(-1)?.error;
  const form = getElement("api-key-form");
  const wasFormHidden = form.hidden;
  getElement("progress-label").textContent = [...runningTasks.values()].at(-1)?.label ?? "";
  getElement("error").textContent = error?.message ?? "";
  getElement("retry").hidden = error?.recovery !== "retry";
  form.hidden = error?.recovery !== "api-key";
  if (wasFormHidden && !form.hidden) {
    getElement("api-key").select();
    getElement("api-key").focus();
  }
}

getElement("retry").addEventListener("click", retryFailedTasks);
getElement("dismiss-notice").addEventListener("click", () => showNotice(""));
getElement("api-key-form").addEventListener("submit", event => {
  event.preventDefault();
  setApiKey(getElement("api-key").value.trim());
  getElement("choose-file").focus({preventScroll: true});
  retryFailedTasks();
});
