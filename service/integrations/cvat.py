"""An auto-annotation function for CVAT: `cvat-cli task auto-annotate --function-module` takes this module's name."""

import os

import cvat_sdk.auto_annotation as cvat
import numpy as np
from cvat_sdk.masks import encode_mask
from cvat_sdk.models import LabeledShapeRequest
from PIL import Image
from scipy.ndimage import find_objects

from crispseg.kernels.crf import check_iterations
from crispseg.kernels.host.contours import find_regions, trace_rings
from crispseg.kernels.host.runs import Runs, find_runs, sum_runs
from crispseg.models.inference.jobs import NetworkSide, SegmentJob, parse_network_side
from crispseg.models.inference.preprocess import convert_to_pixels
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.loading import load_model
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.presets import DEFAULT_MODEL

DEFAULT_MIN_AREA = 16
MAX_LABEL_NAME_LENGTH = 64  # CVAT's limit


class SegmentationFunction:
    """A `DetectionFunction` that gives one shape for each connected region of a class, except the background's.

    Attributes:
        spec: the model's classes. Each label's id is its class id.
    """

    def __init__(self, segmenter: Segmenter, iterations: int | None, network_side: NetworkSide, min_area: int) -> None:
        self._segmenter = segmenter
        self._iterations = iterations
        self._network_side = network_side
        self._min_area = min_area
        label_mapping = LabelMapping.from_label_count(len(segmenter.classes), tuple(segmenter.classes))
        self._is_annotated = np.arange(label_mapping.label_count) != label_mapping.find_background_id()
        labels = [
            cvat.label_spec(name[:MAX_LABEL_NAME_LENGTH], label, type="mask")
            for label, name in enumerate(segmenter.classes)
            if self._is_annotated[label]
        ]
        self.spec = cvat.DetectionFunctionSpec(labels=labels)

    def detect(self, context: cvat.DetectionFunctionContext, image: Image.Image) -> list[LabeledShapeRequest]:
        """Return the regions of `image` as masks, or as polygons if `context.conv_mask_to_poly` is set.

        A region is omitted if the mean probability of its class is below `context.conf_threshold`.
        """
        pixels = convert_to_pixels(image)
        job = SegmentJob(pixels, pixels.shape[:2], self._iterations, confidence=True, network_side=self._network_side)
        (result,) = self._segmenter.run([job])
        assert result.confidence is not None
        runs = find_runs(result.labels)
        run_regions, region_count = find_regions(runs)
        labels = np.empty(region_count, int)
        labels[run_regions] = runs.labels
        areas = np.bincount(run_regions, runs.stops - runs.starts)
        confidences = np.bincount(run_regions, sum_runs(runs, result.confidence)) / (255 * areas)
        is_confident = confidences >= (context.conf_threshold or 0)
        regions = np.flatnonzero(self._is_annotated[labels] & (areas >= self._min_area) & is_confident)
        if context.conv_mask_to_poly:
            create_shape = cvat.polygon
            point_lists = _trace_exteriors(runs, run_regions, regions)
        else:
            create_shape = cvat.mask
            point_lists = _encode_masks(runs, run_regions, regions)
        return [
            create_shape(label, points) for label, points in zip(labels[regions].tolist(), point_lists, strict=True)
        ]


def create(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    device: str | None = None,
    iterations: int | None = None,
    network_side: NetworkSide = "auto",
    min_area: int = DEFAULT_MIN_AREA,
) -> SegmentationFunction:
    """Load a model, and return its function. `cvat-cli` calls this with the values of its `-p` options.

    Args:
        model: as for `load_model`.
        device: as for `load_model`.
        iterations: as for `Segmenter.segment`.
        network_side: as for `Segmenter.segment`.
        min_area: the number of pixels below which a region is omitted.

    Raises:
        ModelError: if the model can't be loaded.
        TypeError: if `iterations` isn't an integer.
        ValueError: if `iterations` is negative, or `network_side` is invalid.
    """
    if iterations is not None:
        check_iterations(iterations)
    network_side = parse_network_side(network_side)
    return SegmentationFunction(load_model(model, device), iterations, network_side, min_area)


def _encode_masks(runs: Runs, run_regions: np.ndarray, regions: np.ndarray) -> list[list[float]]:
    """Return CVAT's encoding of each of `regions`: run lengths, then the box's left, top, right and bottom pixels."""
    # `find_objects` numbers the regions from 1.
    region_numbers = np.repeat(run_regions + 1, runs.stops - runs.starts).reshape(runs.size)
    boxes = find_objects(region_numbers)
    point_lists = []
    for region in regions:
        rows, columns = boxes[region]
        bitmap = region_numbers[rows, columns] == region + 1
        run_lengths = encode_mask(bitmap, (0, 0, *bitmap.shape[::-1]))[:-4]
        point_lists.append([*run_lengths, columns.start, rows.start, columns.stop - 1, rows.stop - 1])
    return point_lists


def _trace_exteriors(runs: Runs, run_regions: np.ndarray, regions: np.ndarray) -> list[list[float]]:
    """Return x, y, x, y, ... of the outline of each of `regions`. CVAT's polygons have no holes."""
    rings = trace_rings(runs, run_regions, np.ones(int(runs.labels.max()) + 1, bool))
    _, exterior_rings = np.unique(rings.regions, return_index=True)
    return [
        rings.vertices[rings.offsets[ring] : rings.offsets[ring + 1]].ravel().tolist()
        for ring in exterior_rings[regions]
    ]
