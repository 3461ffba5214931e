"""Measures a cutout's alpha error and halo beside the hard mask's, on composites whose alpha is known.

Each composite is a drawn subject (a head with hair, a hand, or a wheel with spokes), filled with a crop of one VOC
photo and laid over a crop of another. The mask is the CRF's, from a blurred and displaced version of the true alpha
at the stride of a network, so that it has a network's errors.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import create_parser, print_environment
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from crispseg.models.inference.jobs import DEFAULT_CRF_SIDE, Prediction, RefineJob, Result
from crispseg.models.inference.refiner import Refiner
from crispseg.models.outputs.cutout import make_cutout
from crispseg.models.outputs.label_mapping import LabelMapping

# Subjects are drawn in units of a 500 × 375 image, and antialiased from this many times that size.
WIDTH = 500
HEIGHT = 375
CANVAS_SCALE = 8
LOGITS_SIZE = 125, 94
# Errors are averaged within this distance of a true edge, in the same units.
EDGE_DISTANCE = 6
JPEG_NOISE = 1.5

Stroke = tuple[np.ndarray, float]  # points (N, 2), and a width


class Composite(NamedTuple):
    image: np.ndarray  # uint8 (H, W, 3)
    foreground: np.ndarray  # uint8 (H, W, 3)
    alpha: np.ndarray  # float32 (H, W)


def make_arc(radius: float, start: float = 0, stop: float = 2 * math.pi) -> np.ndarray:
    angles = np.linspace(start, stop, 200)
    return np.column_stack([WIDTH / 2 + radius * np.cos(angles), HEIGHT / 2 + radius * np.sin(angles)])


def draw_hair(generator: np.random.Generator) -> Iterator[Stroke]:
    yield np.array([[WIDTH / 2, HEIGHT / 2 - 10], [WIDTH / 2, HEIGHT / 2 + 10]]), 220
    for _ in range(2500):
        angle = generator.uniform(0, 2 * math.pi)
        root = np.array([WIDTH, HEIGHT]) / 2 + np.array([104, 114]) * (math.cos(angle), math.sin(angle))
        headings = angle + 0.6 * math.sin(5 * angle) + generator.normal(0, 0.3) + generator.normal(0, 0.12, 10).cumsum()
        steps = np.column_stack([np.cos(headings), np.sin(headings)]) * (0.8 + generator.exponential(0.8))
        yield root + steps.cumsum(0), generator.uniform(0.2, 0.5)


def draw_fingers(generator: np.random.Generator) -> Iterator[Stroke]:
    palm = np.array([WIDTH / 2, HEIGHT * 0.68])
    yield np.array([palm, [WIDTH / 2, HEIGHT + 50]]), 120
    for angle in -math.pi / 2 + np.array([-1.1, -0.4, -0.12, 0.17, 0.5]) + generator.normal(0, 0.04, 5):
        direction = np.array([math.cos(angle), math.sin(angle)])
        yield np.array([palm, palm + generator.uniform(150, 200) * direction]), 24


def draw_spokes(generator: np.random.Generator) -> Iterator[Stroke]:
    yield make_arc(140), 22
    yield make_arc(10), 24
    for angle in np.linspace(0, 2 * math.pi, 20, endpoint=False) + generator.uniform(0, 1):
        yield np.array([make_arc(15, angle + 1, angle + 1)[0], make_arc(140, angle, angle)[0]]), 1.5


SUBJECTS: dict[str, Callable[[np.random.Generator], Iterator[Stroke]]] = {
    "hair": draw_hair,
    "fingers": draw_fingers,
    "spokes": draw_spokes,
}


def render_alpha(strokes: Iterator[Stroke], size: tuple[int, int], blur_radius: float) -> np.ndarray:
    canvas = Image.new("L", (WIDTH * CANVAS_SCALE, HEIGHT * CANVAS_SCALE))
    draw = ImageDraw.Draw(canvas)
    for points, width in strokes:
        scaled_points = points * CANVAS_SCALE
        draw.line(scaled_points.ravel().tolist(), 255, max(1, round(width * CANVAS_SCALE)), joint="curve")
        for end in scaled_points[[0, -1]]:
            draw.circle(end.tolist(), width * CANVAS_SCALE / 2, 255)
    antialiased = canvas.resize(size, Image.Resampling.BOX).filter(ImageFilter.GaussianBlur(blur_radius))
    return np.asarray(antialiased, np.float32) / 255


def crop_photo(path: Path, fraction: float, size: tuple[int, int], generator: np.random.Generator) -> np.ndarray:
    """Return a random part of the photo, with `fraction` of its sides, resized to `size`."""
    photo = Image.open(path).convert("RGB")
    corner = generator.uniform(0, 1 - fraction, 2) * photo.size
    box = (*corner, *(corner + np.multiply(photo.size, fraction)))
    return np.asarray(photo.resize(size, Image.Resampling.BICUBIC, box))


def make_composite(subject: str, paths: list[Path], scale: int, generator: np.random.Generator) -> Composite:
    size = WIDTH * scale, HEIGHT * scale
    alpha = render_alpha(SUBJECTS[subject](generator), size, generator.uniform(0.3, 1.2))
    foreground_index, background_index = generator.choice(len(paths), 2, replace=False)
    foreground = crop_photo(paths[foreground_index], 0.3, size, generator)
    background = crop_photo(paths[background_index], 0.8, size, generator)
    image = background + alpha[..., None] * (foreground.astype(np.float32) - background)
    image += JPEG_NOISE * generator.standard_normal(image.shape, np.float32)
    return Composite(image.round().clip(0, 255).astype(np.uint8), foreground, alpha)


def segment_composite(composite: Composite, refiner: Refiner, generator: np.random.Generator) -> Result:
    coarse_alpha = np.asarray(Image.fromarray(composite.alpha).resize(LOGITS_SIZE, Image.Resampling.BOX))
    displacement = ndimage.gaussian_filter(generator.standard_normal(coarse_alpha.shape, np.float32), 3)
    logits = 8 * (ndimage.gaussian_filter(coarse_alpha, 1.2) - 0.5 + 0.1 * displacement / displacement.std())
    prediction = Prediction("logits", logits[None], 2)
    size = composite.alpha.shape
    job = RefineJob(composite.image, size, confidence=True, prediction=prediction, max_side=DEFAULT_CRF_SIDE)
    return next(refiner.run([job]))


def find_edge_pixels(alpha: np.ndarray) -> np.ndarray:
    side = 2 * EDGE_DISTANCE * alpha.shape[1] // WIDTH + 1
    return ndimage.maximum_filter(alpha, side) - ndimage.minimum_filter(alpha, side) > 0.1


def measure_errors(cutout: np.ndarray, composite: Composite, is_edge: np.ndarray) -> tuple[float, float]:
    """Return the mean alpha error near edges, and the halo there, both in 8-bit levels.

    The halo is the error of the visible color: its difference from the true foreground's, weighted by the cutout's
    alpha.
    """
    edge_pixels = cutout[is_edge].astype(np.float32)
    alpha = edge_pixels[:, 3] / 255
    color_errors = np.abs(edge_pixels[:, :3] - composite.foreground[is_edge]).mean(1)
    return 255 * float(np.abs(alpha - composite.alpha[is_edge]).mean()), float(np.average(color_errors, weights=alpha))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--split", default="val", help="the split whose photos are used")
    parser.add_argument("--count", type=int, default=12, help="composites of each subject; a sixth at 12 megapixels")
    parser.add_argument("--out", type=Path, help="a directory for the composites and their cutouts")
    arguments = parser.parse_args()
    print_environment(arguments.device)
    names = (arguments.voc / f"ImageSets/Segmentation/{arguments.split}.txt").read_text().split()
    paths = [arguments.voc / f"JPEGImages/{name}.jpg" for name in names]
    refiner = Refiner(torch.device(arguments.device))
    label_mapping = LabelMapping.from_label_count(2)
    generator = np.random.default_rng(0)
    print(f"{'':20} {'alpha error':>17} {'halo':>17}\n{'':20}", *["hard mask  cutout"] * 2)
    for scale, count in [(1, arguments.count), (8, max(1, arguments.count // 6))]:
        for subject in SUBJECTS:
            errors = []
            for index in range(count):
                composite = make_composite(subject, paths, scale, generator)
                result = segment_composite(composite, refiner, generator)
                cutout = make_cutout(composite.image, result, label_mapping)
                hard_cutout = np.dstack([composite.image, 255 * result.labels])
                is_edge = find_edge_pixels(composite.alpha)
                errors.append([measure_errors(pixels, composite, is_edge) for pixels in (hard_cutout, cutout)])
                if arguments.out:
                    arguments.out.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(composite.image).save(arguments.out / f"{subject}-{scale}-{index}.jpg", quality=95)
                    Image.fromarray(cutout).save(arguments.out / f"{subject}-{scale}-{index}.png", compress_level=1)
            row_name = f"{subject}, {WIDTH * scale}×{HEIGHT * scale}"
            print(f"{row_name:20}", *(f"{error:8.1f}" for error in np.mean(errors, 0).T.ravel()), flush=True)


if __name__ == "__main__":
    main()
