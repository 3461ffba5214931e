// The classes that a model found, with a checkbox for each that selects it for the cut-out.

import {createElement, createSwatch, getElement} from "./dom.js";

const MAX_LISTED_CLASS_COUNT = 30;

const selectionById = new Map();  // a class keeps its checkbox's state when the iterations change
let foundClasses = [];

export function resetLegend() {
  selectionById.clear();
}

export function getSelectedClasses() {
  return foundClasses.filter(({id}) => selectionById.get(id));
}

/** Lists the classes in `segmentation`, which is `model`'s response for format=json, the largest first. */
export function showLegend(model, {width, height, classes}) {
  foundClasses = classes.map(({id, area}) => ({...model.classes[id], share: area / (width * height)}));
  foundClasses.sort((first, second) => second.share - first.share);
  // If no class is the background, selecting all the others would cut nothing out.
  const hasBackground = model.classes.some(({isBackground}) => isBackground);
  for (const {id, isBackground} of foundClasses) {
    if (!selectionById.has(id)) selectionById.set(id, hasBackground && !isBackground);
  }
  getElement("legend").replaceChildren(...foundClasses.map(createRow));
  const isOnlyBackground = foundClasses.every(({isBackground}) => isBackground);
  getElement("no-class-message").textContent = isOnlyBackground ? describeKnownClasses(model) : "";
  renderCutoutButton();
}

function describeKnownClasses(model) {
  const names = model.classes.filter(({isBackground}) => !isBackground).map(({name}) => name);
  const listedNames = names.slice(0, MAX_LISTED_CLASS_COUNT).join(", ");
  const omittedCount = names.length - MAX_LISTED_CLASS_COUNT;
  const remainder = omittedCount > 0 ? `, and ${omittedCount} more in the list above the image` : "";
  return `The model found none of the classes that it knows: ${listedNames}${remainder}. ` +
    "For any other object, choose “Draw scribbles”.";
}

function createRow({id, name, color, share}) {
  const checkbox = createElement("input", {type: "checkbox", checked: selectionById.get(id)});
  checkbox.addEventListener("change", () => {
    selectionById.set(id, checkbox.checked);
    renderCutoutButton();
  });
  const nameLabel = createElement("span", {className: "name"}, name);
  const percent = share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
  const areaLabel = createElement("span", {className: "muted"}, percent);
  return createElement("li", {}, createElement("label", {}, checkbox, createSwatch(color), nameLabel, areaLabel));
}

function renderCutoutButton() {
  const hasSelection = getSelectedClasses().length > 0;
  getElement("segment-cutout").disabled = !hasSelection;
  getElement("cutout-hint").textContent = hasSelection
    ? "A PNG of the checked classes, transparent elsewhere."
    : "First check the classes to keep.";
}
