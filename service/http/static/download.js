// The download buttons.

import {createElement} from "./dom.js";
import {isTaskRunning, runTask} from "./tasks.js";

const URL_LIFETIME_MS = 60_000;
const OUTPUTS = {
  png: {description: "mask", suffix: "-mask.png"},
  cutout: {description: "cut-out", suffix: "-cutout.png"},
};

/** Calls `onRequest(format)` when a download button is activated, but only once for a double click or a held key. */
export function listenForDownloads(onRequest) {
  for (const button of document.querySelectorAll("button[data-format]")) {
    button.addEventListener("click", event => {
      if (event.detail <= 1) onRequest(button.dataset.format);
    });
    button.addEventListener("keydown", event => {
      if (event.repeat && event.key === "Enter") event.preventDefault();
    });
  }
}

/** Saves the result of `fetchFile(signal)`, unless a download with the same `image` and `key` is running. */
export function startDownload(image, format, {key, fetchFile}) {
  const taskKey = `download ${image.id} ${key}`;
  if (isTaskRunning(taskKey)) return;
  const {description, suffix} = OUTPUTS[format];
  runTask(taskKey, `Preparing the ${description}…`, async signal => {
    const href = URL.createObjectURL(await fetchFile(signal));
    createElement("a", {href, download: image.name.replace(/\.[^.]*$/, "") + suffix}).click();
    setTimeout(() => URL.revokeObjectURL(href), URL_LIFETIME_MS);
  });
}
