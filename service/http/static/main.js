// Connects the controls to the selected view. A view is a module that exports:
//   resetView(): discards its result.
//   updateView(image, limits, signal): shows the result for its controls, and fetches only what has changed.
//   describeDownload(image, format): returns {key, fetchFile} for its controls. See `startDownload`.

import {getElement} from "./dom.js";
import {listenForDownloads, startDownload} from "./download.js";
import {listenForImageFiles} from "./image-file.js";
import {loadModels} from "./models.js";
import * as scribbleView from "./scribble-view.js";
import * as segmentView from "./segment-view.js";
import {clearFailedTasks, runTask} from "./tasks.js";

// A held arrow key changes a control many times a second.
const DEBOUNCE_MS = 200;
const VIEWS = {segment: segmentView, scribble: scribbleView};

let view = segmentView;
let image = null;

function updatePage(delayMs = 0) {
  clearFailedTasks();
  runTask("update", image ? `Segmenting ${image.name}…` : "Connecting…", async signal => {
    await new Promise(resolve => setTimeout(resolve, delayMs));
    const limits = await loadModels(signal);
    signal.throwIfAborted();
    if (!image) return;
    await image.read(limits.max_body_bytes);
    signal.throwIfAborted();
    await view.updateView(image, limits, signal);
  });
}

function selectImage(selectedImage) {
  image = selectedImage;
  document.body.classList.add("has-image");
  for (const {resetView} of Object.values(VIEWS)) resetView();
  updatePage();
}

function selectView(name) {
  view = VIEWS[name];
  for (const element of document.querySelectorAll("[data-view]")) element.hidden = element.dataset.view !== name;
  updatePage();
}

listenForImageFiles(selectImage);
listenForDownloads(format => startDownload(image, format, view.describeDownload(image, format)));
getElement("view-choice").addEventListener("change", event => selectView(event.target.value));
getElement("model").addEventListener("change", () => {
  segmentView.resetView();
  updatePage(DEBOUNCE_MS);
});
getElement("iterations").addEventListener("input", () => updatePage(DEBOUNCE_MS));
getElement("drawing").addEventListener("change", () => updatePage(DEBOUNCE_MS));
updatePage();
