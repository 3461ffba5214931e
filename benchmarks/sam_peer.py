"""Refines a mask with Segment Anything (Kirillov et al. 2023), prompted with each region's box and points."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch.nn.functional import interpolate, pad
from transformers import SamModel

from crispseg.models.inference.jobs import scale_size
from crispseg.models.networks.base import IMAGENET_MEAN, IMAGENET_STD

INPUT_SIDE = 1024
POINT_COUNT = 3
# A smaller region keeps its pixels.
MIN_REGION_AREA = 200


class Region(NamedTuple):
    """A connected region of one class. Coordinates are (x, y)."""

    class_id: int
    is_inside: np.ndarray
    box: tuple[int, int, int, int]
    points: list[tuple[int, int]]


def find_regions(mask: np.ndarray, background: int | None) -> list[Region]:
    """Return the regions to prompt with. Each point is the farthest from the region's edge and from earlier points."""
    regions = []
    for class_id in set(np.unique(mask).tolist()) - {background}:
        components, _ = ndimage.label(mask == class_id, np.ones((3, 3)))
        for index, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
            crop = components[rows, columns] == index
            if crop.sum() < MIN_REGION_AREA:
                continue
            distances = ndimage.distance_transform_edt(np.pad(crop, 1))[1:-1, 1:-1]
            y, x = np.mgrid[rows, columns]
            points = []
            for _ in range(POINT_COUNT):
                point = x.flat[distances.argmax()], y.flat[distances.argmax()]
                distances = np.minimum(distances, np.hypot(x - point[0], y - point[1]))
                points.append(point)
            box = columns.start, rows.start, columns.stop - 1, rows.stop - 1
            regions.append(Region(class_id, components == index, box, points))
    return regions


class SamRefiner:
    """On a GPU, SAM runs in float16, with all of an image's regions in one batch."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._device = device
        self._dtype = torch.float16 if device.type == "cuda" else torch.float32
        self._model = SamModel.from_pretrained(name, dtype=self._dtype).to(device).eval()
        self._mean = 255 * torch.tensor(IMAGENET_MEAN, device=device).view(-1, 1, 1)
        self._std = 255 * torch.tensor(IMAGENET_STD, device=device).view(-1, 1, 1)

    @torch.inference_mode()
    def refine_mask(
        self, pixels: np.ndarray, mask: np.ndarray, regions: list[Region], background: int | None
    ) -> np.ndarray:
        """Replace each region with the one of SAM's three masks that overlaps it best.

        A pixel that leaves its region and joins no other becomes `background`, or keeps its class if that is None.
        """
        if not regions:
            return mask
        height, width = scale_size(mask.shape, INPUT_SIDE)
        image = torch.tensor(pixels, device=self._device).permute(2, 0, 1)[None].float()
        image = (interpolate(image, (height, width), mode="bilinear") - self._mean) / self._std
        class_ids, inside_masks, boxes, points = (
            torch.tensor(np.array(values), device=self._device) for values in zip(*regions, strict=True)
        )
        scale = INPUT_SIDE / max(mask.shape)
        output = self._model(
            pixel_values=pad(image, (0, INPUT_SIDE - width, 0, INPUT_SIDE - height)).to(self._dtype),
            input_points=(scale * points[None]).to(self._dtype),
            input_labels=torch.ones_like(points[None, ..., 0]),
            input_boxes=(scale * boxes[None]).to(self._dtype),
        )
        logits = interpolate(output.pred_masks[0], (INPUT_SIDE, INPUT_SIDE), mode="bilinear")
        logits = interpolate(logits[..., :height, :width], mask.shape, mode="bilinear")
        intersections = ((logits > 0) & inside_masks[:, None]).sum((2, 3))
        unions = ((logits > 0) | inside_masks[:, None]).sum((2, 3))
        best_logits, best_regions = logits[range(len(regions)), (intersections / unions).argmax(1)].max(0)
        unclaimed = torch.tensor(mask, device=self._device).long()
        if background is not None:
            unclaimed.masked_fill_(inside_masks.any(0), background)
        return torch.where(best_logits > 0, class_ids[best_regions], unclaimed).cpu().numpy()
