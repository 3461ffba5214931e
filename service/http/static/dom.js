// Helpers for elements. Text is always appended as text nodes, and never parsed as HTML.

export const getElement = id => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Returns a square of `color`, [red, green, blue], or a dashed outline for null. */
export function createSwatch(color) {
  const swatch = createElement("span", {className: "swatch"});
  if (color) swatch.style.background = `rgb(${color})`;
  else swatch.style.borderStyle = "dashed";
  return swatch;
}

export function setImageSource(imageElement, blob) {
  URL.revokeObjectURL(imageElement.src);
  imageElement.src = URL.createObjectURL(blob);
}

export function formatCount(count, singular, plural) {
  return `${count} ${count === 1 ? singular : plural}`;
}
