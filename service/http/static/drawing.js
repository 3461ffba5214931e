// The drawing area: strokes by mouse, pen, touch and keyboard. It fires "change" when its strokes change.

import {createElement, createSwatch, getElement} from "./dom.js";

// The server takes black strokes as the background, which a cut-out drops.
export const BACKGROUND_BRUSH = {name: "Background", color: [0, 0, 0]};
const BRUSHES = [
  {name: "Object", color: [0, 200, 90]},
  BACKGROUND_BRUSH,
  {name: "Object 2", color: [255, 70, 160]},
  {name: "Object 3", color: [40, 150, 255]},
  {name: "Object 4", color: [255, 200, 0]},
];
const ARROW_DIRECTIONS = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]};
// Lengths are in percent of the image's long side, like the brush size.
const KEYBOARD_STEP = 2;
const OUTLINE_WIDTH = 0.2;

const drawing = getElement("drawing");
let size = {width: 1, height: 1};
let cursor = {x: 0, y: 0};
let selectedBrush = BRUSHES[0];
let strokeHistory = [[]];  // the strokes after each edit, the current ones last
let activeStroke = null;  // {stroke, element, pointerId}; a keyboard's stroke has no pointerId

/** Returns the finished strokes, each {brush, width, path}. `path` is SVG path data, in the image's pixels. */
export function getStrokes() {
  return strokeHistory.at(-1);
}

/** Removes the strokes, and fits the drawing area to an image of `imageSize`, {width, height}. */
export function resetDrawing(imageSize) {
  size = imageSize;
  drawing.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  drawing.style.setProperty("--outline-width", `${convertToPixels(OUTLINE_WIDTH)}px`);
  strokeHistory = [[]];
  renderStrokes();
  moveCursor(size.width / 2, size.height / 2);
}

function convertToPixels(percent) {
  return (percent * Math.max(size.width, size.height)) / 100;
}

function getBrushWidth() {
  return convertToPixels(getElement("brush-size").valueAsNumber);
}

function createPathElement({brush, width, path}) {
  const element = document.createElementNS(drawing.namespaceURI, "path");
  element.setAttribute("d", path);
  element.setAttribute("stroke", `rgb(${brush.color})`);
  element.setAttribute("stroke-width", width);
  return element;
}

/** Shows the finished strokes, and discards the active one. */
function renderStrokes() {
  activeStroke = null;
  getElement("strokes").replaceChildren(...getStrokes().map(createPathElement));
  // Unlike `disabled`, this leaves the focus on the button.
  getElement("undo").ariaDisabled = strokeHistory.length === 1;
  getElement("clear").ariaDisabled = getStrokes().length === 0;
}

function setHistory(newHistory) {
  strokeHistory = newHistory;
  renderStrokes();
  drawing.dispatchEvent(new Event("change"));
}

function renderCursor() {
  const circle = getElement("brush-cursor");
  circle.setAttribute("cx", cursor.x);
  circle.setAttribute("cy", cursor.y);
  circle.setAttribute("r", getBrushWidth() / 2);
}

/** Moves the cursor, and extends the active stroke if there is one. */
function moveCursor(x, y) {
  cursor = {x, y};
  renderCursor();
  if (!activeStroke) return;
  activeStroke.stroke.path += `L${x} ${y}`;
  activeStroke.element.setAttribute("d", activeStroke.stroke.path);
}

function startStroke(pointerId) {
  // A canvas draws no dot for a path of zero length.
  const stroke = {brush: selectedBrush, width: getBrushWidth(), path: `M${cursor.x} ${cursor.y}h0.01`};
  activeStroke = {stroke, element: createPathElement(stroke), pointerId};
  getElement("strokes").append(activeStroke.element);
}

function finishStroke(pointerId) {
  if (!activeStroke || activeStroke.pointerId !== pointerId) return;
  setHistory([...strokeHistory, [...getStrokes(), activeStroke.stroke]]);
}

function moveCursorToPointer({clientX, clientY}) {
  const {left, top, width, height} = drawing.getBoundingClientRect();
  moveCursor(((clientX - left) / width) * size.width, ((clientY - top) / height) * size.height);
}

function handlePointerDown(event) {
  renderStrokes();  // a second finger starts a scroll or a zoom, so the first one's stroke is discarded
  if (!event.isPrimary || event.button !== 0) return;
  drawing.setPointerCapture(event.pointerId);
  moveCursorToPointer(event);
  startStroke(event.pointerId);
}

function handleKeyDown(event) {
  const direction = ARROW_DIRECTIONS[event.key];
  if ((!direction && event.key !== " ") || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (!activeStroke && (event.shiftKey || !direction)) startStroke();
  if (!direction) return;
  const step = convertToPixels(KEYBOARD_STEP);
  const clamp = (value, max) => Math.min(Math.max(value, 0), max);
  moveCursor(clamp(cursor.x + step * direction[0], size.width), clamp(cursor.y + step * direction[1], size.height));
}

function createBrushChoice(brush) {
  const input = createElement("input", {type: "radio", name: "brush", checked: brush === selectedBrush});
  input.addEventListener("change", () => (selectedBrush = brush));
  return createElement("label", {}, input, createSwatch(brush.color), brush.name);
}

getElement("brushes").append(...BRUSHES.map(createBrushChoice));
getElement("brush-size").addEventListener("input", renderCursor);
getElement("undo").addEventListener("click", () => {
  if (strokeHistory.length > 1) setHistory(strokeHistory.slice(0, -1));
});
getElement("clear").addEventListener("click", () => {
  if (getStrokes().length > 0) setHistory([...strokeHistory, []]);
});
drawing.addEventListener("pointerdown", handlePointerDown);
drawing.addEventListener("pointermove", event => {
  if (event.pointerId === activeStroke?.pointerId) moveCursorToPointer(event);
});
drawing.addEventListener("pointerup", event => finishStroke(event.pointerId));
drawing.addEventListener("pointercancel", renderStrokes);
drawing.addEventListener("keydown", handleKeyDown);
drawing.addEventListener("keyup", event => {
  if (event.key === "Shift" || event.key === " ") finishStroke();
});
drawing.addEventListener("blur", () => finishStroke());
