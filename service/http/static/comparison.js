// Two overlays of one image, and the divider between them.

import {getElement, setImageSource} from "./dom.js";

// A touch moves the divider only after this many pixels sideways. Until then, it may be the start of a scroll.
const MIN_TOUCH_DRAG_DISTANCE = 10;

const comparison = getElement("comparison");
const slider = getElement("split");
let drag = null;  // {startX, startY, isActive}

export function showOverlays(unrefined, refined) {
  setImageSource(getElement("unrefined"), unrefined);
  setImageSource(getElement("refined"), refined);
}

function renderDivider() {
  comparison.style.setProperty("--split", `${slider.value}%`);
}

function moveDivider({clientX}) {
  const {left, width} = comparison.getBoundingClientRect();
  slider.value = (100 * (clientX - left)) / width;
  renderDivider();
}

function startDrag(event) {
  if (!event.isPrimary || event.button !== 0) return;
  drag = {startX: event.clientX, startY: event.clientY, isActive: event.pointerType === "mouse"};
  comparison.setPointerCapture(event.pointerId);
}

function continueDrag(event) {
  if (!drag || !event.isPrimary) return;
  const distanceX = Math.abs(event.clientX - drag.startX);
  const distanceY = Math.abs(event.clientY - drag.startY);
  drag.isActive ||= distanceX > Math.max(MIN_TOUCH_DRAG_DISTANCE, distanceY);
  if (drag.isActive) moveDivider(event);
}

function endDrag() {
  drag = null;
}

comparison.addEventListener("pointerdown", startDrag);
comparison.addEventListener("pointermove", continueDrag);
comparison.addEventListener("pointerup", endDrag);
comparison.addEventListener("pointercancel", endDrag);
comparison.addEventListener("click", moveDivider);
slider.addEventListener("input", renderDivider);
renderDivider();
