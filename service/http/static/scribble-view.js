// The view "Draw scribbles". main.js describes the functions that a view exports.

import {fetchPropagation, fetchSegmentation} from "./api.js";
import {getElement, setImageSource} from "./dom.js";
import {BACKGROUND_BRUSH, getStrokes, resetDrawing} from "./drawing.js";
import {formatClassesParameter, getSelectedModel} from "./models.js";
import {rasterizeStrokes} from "./scribbles.js";

const JPEG_SIGNATURE = 0xffd8;

const section = getElement("scribble-result");
const overlay = getElement("scribble-overlay");
let imageSize = null;
let scribbles = null;  // {strokes, canvas, isComplete} for the current strokes
let overlayStrokes = null;  // the strokes whose result is on screen

export function resetView() {
  imageSize = null;
  section.hidden = true;
  overlay.hidden = true;
  getElement("scribble-instruction").textContent = "Select any object with a few strokes. First choose an image.";
}

export async function updateView(image, limits, signal) {
  if (!imageSize) await loadPlainImage(image, signal);
  const {strokes, canvas, isComplete} = scribbles;
  if (!isComplete || (strokes === overlayStrokes && !overlay.hidden)) return;
  const mask = await fetchResult(image, canvas, "png", signal);
  signal.throwIfAborted();
  overlayStrokes = strokes;
  setImageSource(overlay, mask);
  overlay.hidden = false;
}

export function describeDownload(image, format) {
  const {strokes, canvas} = scribbles;
  return {key: JSON.stringify([format, strokes]), fetchFile: signal => fetchResult(image, canvas, format, signal)};
}

async function fetchResult(image, canvas, format, signal) {
  return fetchPropagation(image, await canvas.convertToBlob(), format, signal);
}

/** Shows the image with no tint. */
async function loadPlainImage(image, signal) {
  getElement("scribble-instruction").textContent = "";
  const {blob, size} = (await decodeJpeg(image)) ?? (await decodeOnServer(image, signal));
  signal.throwIfAborted();
  imageSize = size;
  setImageSource(getElement("plain-image"), blob);
  resetDrawing(size);
  updateScribbles();
  section.style.setProperty("--aspect", size.width / size.height);
  section.hidden = false;
}

/** Returns null for any other format, which a browser may not read, or may orient differently from the server. */
async function decodeJpeg({contents}) {
  const header = new DataView(await contents.slice(0, 2).arrayBuffer());
  if (header.byteLength < 2 || header.getUint16(0) !== JPEG_SIGNATURE) return null;
  return measureImage(contents).catch(() => null);
}

/** A cut-out that keeps every class is the upright image itself. */
async function decodeOnServer(image, signal) {
  const model = getSelectedModel();
  const classes = formatClassesParameter(model, model.classes);
  const parameters = {model: model.name, format: "cutout", classes, iterations: 0};
  return measureImage(await fetchSegmentation(image, parameters, signal));
}

async function measureImage(blob) {
  const bitmap = await createImageBitmap(blob);
  const size = {width: bitmap.width, height: bitmap.height};
  bitmap.close();
  return {blob, size};
}

function updateScribbles() {
  const strokes = getStrokes();
  const {canvas, brushes} = rasterizeStrokes(strokes, imageSize);
  const hasBackground = brushes.has(BACKGROUND_BRUSH);
  const hasObject = [...brushes].some(brush => brush !== BACKGROUND_BRUSH);
  const isComplete = hasObject && hasBackground;
  scribbles = {strokes, canvas, isComplete};
  if (!isComplete) overlay.hidden = true;
  for (const id of ["scribble-cutout", "scribble-mask"]) getElement(id).disabled = !isComplete;
  getElement("scribble-instruction").textContent = getInstruction(hasObject, hasBackground);
}

function getInstruction(hasObject, hasBackground) {
  if (!hasObject) return "Draw a stroke inside the object, with the Object brush.";
  if (!hasBackground) return "Now choose the Background brush, and draw outside the object.";
  return "Add strokes wherever the result is wrong.";
}

getElement("drawing").addEventListener("change", updateScribbles);
resetView();
