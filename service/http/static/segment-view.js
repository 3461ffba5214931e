// The view "Use a model". main.js describes the functions that a view exports.

import {fetchSegmentation} from "./api.js";
import {showOverlays} from "./comparison.js";
import {formatCount, getElement} from "./dom.js";
import {getSelectedClasses, resetLegend, showLegend} from "./legend.js";
import {formatClassesParameter, getSelectedModel} from "./models.js";

const section = getElement("segment-result");
const slider = getElement("iterations");
let sliderModel = null;  // the model whose default the slider started from
let result = null;  // {iterations, networkSide, unrefinedOverlay} of the result on screen

export function resetView() {
  result = null;
  section.hidden = true;
  resetLegend();
}

export async function updateView(image, limits, signal) {
  const model = getSelectedModel();
  if (sliderModel !== model) {
    sliderModel = model;
    slider.max = limits.max_iterations;
    slider.value = model.iterations;
  }
  if (result?.iterations !== slider.valueAsNumber) await loadResult(image, model, signal);
  renderIterations();
}

export function describeDownload(image, format) {
  const parameters = {...getParameters(), format};
  if (format === "cutout") parameters.classes = formatClassesParameter(getSelectedModel(), getSelectedClasses());
  return {key: JSON.stringify(parameters), fetchFile: signal => fetchSegmentation(image, parameters, signal)};
}

/** Returns the parameters that the controls show, which the result on screen may not have yet. */
function getParameters() {
  // The server chooses the scale once for each image and model, so that all the outputs have the same one.
  const networkSide = result?.networkSide ?? "auto";
  return {model: getSelectedModel().name, iterations: slider.valueAsNumber, network_side: networkSide};
}

async function loadResult(image, model, signal) {
  const parameters = getParameters();
  const {iterations} = parameters;
  const json = await fetchSegmentation(image, {...parameters, format: "json"}, signal);
  const segmentation = JSON.parse(await json.text());
  const {width, height, network_side: networkSide = "auto"} = segmentation;
  // The server draws the overlays, because it reads formats that a browser can't.
  const overlayParameters = {...parameters, network_side: networkSide, format: "overlay"};
  const fetchOverlay = count => fetchSegmentation(image, {...overlayParameters, iterations: count}, signal);
  const unrefinedOverlay = result?.unrefinedOverlay ?? (await fetchOverlay(0));
  const refinedOverlay = iterations === 0 ? unrefinedOverlay : await fetchOverlay(iterations);
  signal.throwIfAborted();

  result = {iterations, networkSide, unrefinedOverlay};
  showOverlays(unrefinedOverlay, refinedOverlay);
  showLegend(model, segmentation);
  const iterationCount = formatCount(iterations, "iteration", "iterations");
  getElement("summary").textContent = `${image.name}, ${width}×${height}, ${iterationCount}`;
  section.style.setProperty("--aspect", width / height);
  section.hidden = false;
}

function renderIterations() {
  getElement("iteration-count").textContent = slider.value;
  section.classList.toggle("stale", result?.iterations !== slider.valueAsNumber);
}

slider.addEventListener("input", renderIterations);
