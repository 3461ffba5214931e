// The server's models and limits, the choice of a model, and the list of its classes.

import {fetchModels} from "./api.js";
import {createElement, createSwatch, formatCount, getElement} from "./dom.js";

const select = getElement("model");
let models = [];
let limits = null;

/** Fetches the models unless that has been done, and returns the server's limits. */
export async function loadModels(signal) {
  if (limits) return limits;
  const response = await fetchModels(signal);
  signal.throwIfAborted();
  models = response.models.map(model => ({...model, classes: describeClasses(model)}));
  limits = response.limits;
  select.replaceChildren(...models.map(({name, device}) => new Option(`${name} (${device})`, name)));
  select.disabled = false;
  renderClassList();
  return limits;
}

/** Returns {name, device, iterations, classes}, where `classes` has {id, name, color, isBackground} at each id. */
export function getSelectedModel() {
  return models[select.selectedIndex];
}

/** Returns the value of the `classes` parameter that selects `classes`, which are some of `model`'s. */
export function formatClassesParameter(model, classes) {
  // The server matches names before ids, and a name may be a number.
  const names = new Set(model.classes.map(({name}) => name));
  return classes.map(({id, name}) => (names.has(String(id)) ? name : id)).join(",");
}

function describeClasses({classes, palette, background_id: backgroundId}) {
  return classes.map((name, id) => ({
    id,
    name,
    color: palette[id].some(Boolean) ? palette[id] : null,  // the overlay doesn't tint a black class
    isBackground: id === backgroundId,
  }));
}

function renderClassList() {
  const {classes} = getSelectedModel();
  const count = formatCount(classes.length, "class", "classes");
  getElement("model-summary").textContent = `This model knows ${count}`;
  const sortedClasses = classes.toSorted((first, second) => first.name.localeCompare(second.name));
  const items = sortedClasses.map(({name, color}) => createElement("li", {}, createSwatch(color), name));
  getElement("model-classes").replaceChildren(...items);
  getElement("model-details").hidden = false;
}

select.addEventListener("change", renderClassList);
