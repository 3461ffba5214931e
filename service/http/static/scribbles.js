// Converts strokes into the `scribbles` image of v1/propagate.

// The server scales scribbles up to the image's size.
const MAX_SIDE = 1024;
// A narrower stroke may cover no pixel completely.
const MIN_STROKE_WIDTH = 3;

/**
 * Draws `strokes` for an image of `width` × `height`. Returns {canvas, brushes}, where each pixel of the canvas
 * is transparent or has exactly a brush's color, and `brushes` is the Set of those that are visible.
 */
export function rasterizeStrokes(strokes, {width, height}) {
  const scale = Math.min(1, MAX_SIDE / Math.max(width, height));
  const canvas = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  const context = canvas.getContext("2d", {willReadFrequently: true});
  context.scale(canvas.width / width, canvas.height / height);
  context.lineCap = "round";
  context.lineJoin = "round";
  for (const stroke of strokes) {
    context.strokeStyle = `rgb(${stroke.brush.color})`;
    context.lineWidth = Math.max(stroke.width, MIN_STROKE_WIDTH / scale);
    context.stroke(new Path2D(stroke.path));
  }
  const imageData = context.getImageData(0, 0, canvas.width, canvas.height);
  const brushes = clearBlendedPixels(imageData.data, strokes.map(({brush}) => brush));
  context.putImageData(imageData, 0, 0);
  return {canvas, brushes};
}

/** Clears the anti-aliased pixels of the RGBA bytes `data`, and returns the Set of `brushes` that have pixels left. */
function clearBlendedPixels(data, brushes) {
  const packColor = color => new Uint32Array(Uint8Array.of(...color, 255).buffer)[0];
  const brushByPixel = new Map(brushes.map(brush => [packColor(brush.color), brush]));
  const visibleBrushes = new Set();
  const pixels = new Uint32Array(data.buffer);
  for (let index = 0; index < pixels.length; index++) {
    if (pixels[index] === 0) continue;
    const brush = brushByPixel.get(pixels[index]);
    if (brush) visibleBrushes.add(brush);
    else pixels[index] = 0;
  }
  return visibleBrushes;
}
