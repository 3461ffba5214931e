"""Makes training examples on the device, with no host synchronization: crops, degraded masks, and scribbles.

Lengths are in cells of the prompt, each 1.75 pixels of the network's input.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, max_pool2d

from crispseg.models.prompting.network import ARCHITECTURE, CELLS_PER_PATCH

CANVAS_SIDE = 512
CROP_PATCHES = 26
CROP_SIDE = CROP_PATCHES * ARCHITECTURE.stride
PROMPT_SIDE = CROP_PATCHES * CELLS_PER_PATCH
# An unlabeled pixel within this distance of a labeled one takes its label in a prompt.
FILL_DISTANCE = 10
MAX_STROKES = 6
UPLOAD_CHUNK_SIZE = 64
# The side of the crop that fills a region of a collage. It divides CROP_SIDE.
TEXTURE_SIDE = 91


class Batch(NamedTuple):
    images: Tensor  # (B, 3, CROP_SIDE, CROP_SIDE) of 0-255
    prompts: Tensor  # (2B, L, PROMPT_SIDE, PROMPT_SIDE): a degraded mask for each image, and then scribbles for each
    targets: Tensor  # (B, L, PROMPT_SIDE, PROMPT_SIDE): each label's share of a cell


class ExampleGenerator:
    """Holds labeled images on a device, and draws random batches from them."""

    def __init__(self, samples: Sequence[tuple[np.ndarray, np.ndarray]], device: torch.device) -> None:
        """Each sample is uint8 pixels (h, w, 3) and class ids (h, w), with 255 unlabeled, up to `CANVAS_SIDE`."""
        self._device = device
        self._images = torch.zeros(len(samples), CANVAS_SIDE, CANVAS_SIDE, 3, dtype=torch.uint8, device=device)
        # For each image, the labels as given, and with the unlabeled pixels filled.
        self._labels = torch.zeros(len(samples), 2, CANVAS_SIDE, CANVAS_SIDE, dtype=torch.uint8, device=device)
        image_buffer = np.zeros((UPLOAD_CHUNK_SIZE, CANVAS_SIDE, CANVAS_SIDE, 3), np.uint8)
        label_buffer = np.zeros((UPLOAD_CHUNK_SIZE, 1, CANVAS_SIDE, CANVAS_SIDE), np.uint8)
        for start in range(0, len(samples), UPLOAD_CHUNK_SIZE):
            chunk = samples[start : start + UPLOAD_CHUNK_SIZE]
            label_buffer.fill(0)
            for index, (pixels, class_ids) in enumerate(chunk):
                height, width = class_ids.shape
                image_buffer[index, :height, :width] = pixels
                label_buffer[index, 0, :height, :width] = _number_labels(class_ids)
            labels = torch.from_numpy(label_buffer[: len(chunk)]).to(device)
            self._images[start : start + len(chunk)] = torch.from_numpy(image_buffer[: len(chunk)])
            self._labels[start : start + len(chunk)] = torch.cat([labels, _fill_unlabeled(labels)], 1)
        self._sizes = torch.tensor([class_ids.shape[::-1] for _, class_ids in samples], device=device).float()

    def draw_batch(self, batch_size: int, label_count: int) -> Batch:
        """Return random crops. Beyond `label_count` classes, an image's smaller ones join random labels."""
        indices = torch.randint(len(self._sizes), [batch_size], device=self._device)
        sizes = self._sizes[indices]
        zoom = self._draw_uniform(0.65, 1.5, batch_size, 1) * self._draw_uniform(0.87, 1.15, batch_size, 2)
        extents = torch.minimum(CROP_SIDE * zoom, sizes - 1)
        centers = 0.5 + extents / 2 + self._draw_uniform(0, 1, batch_size, 2) * (sizes - 1 - extents)
        extents[:, 0] *= self._draw_uniform(-1, 1, batch_size).sign()

        def sample_crop(planes: Tensor, points: Tensor, mode: str) -> Tensor:
            positions = centers[:, None, None] + points.clamp(-1, 1) * extents[:, None, None] / 2
            return grid_sample(planes.float(), positions * (2 / CANVAS_SIDE) - 1, mode, align_corners=False)

        images = sample_crop(self._images[indices].movedim(3, 1), self._make_grid(CROP_SIDE), "bilinear")
        ranks = torch.arange(256, device=self._device).expand(batch_size, -1)
        label_table = torch.where(ranks <= label_count, ranks, torch.randint_like(ranks, 1, label_count + 1))
        labels = self._labels[indices]
        label_values = torch.arange(1, label_count + 1, device=self._device).view(-1, 1, 1)

        def sample_shares(planes: Tensor, points: Tensor) -> Tensor:
            crop = sample_crop(planes, points, "nearest")
            crop_labels = label_table.gather(1, crop.flatten(1).long()).view_as(crop)
            return avg_pool2d((crop_labels == label_values).float(), 2)

        points = self._make_grid(2 * PROMPT_SIDE)
        is_collage = self._draw_flags(0.12, batch_size)
        targets = sample_shares(torch.where(is_collage, labels[:, 1:], labels[:, :1]), points)
        images = self._jitter_colors(torch.where(is_collage, self._make_collages(images, targets), images))
        masks = self._degrade_masks(sample_shares(labels[:, 1:], self._distort_grid(points, batch_size)))
        return Batch(images, torch.cat([masks, self._draw_scribbles(targets)]), targets)

    def _draw_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._device).uniform_(low, high)

    def _draw_flags(self, probability: float, batch_size: int) -> Tensor:
        return self._draw_uniform(0, 1, batch_size, 1, 1, 1) < probability

    def _draw_field(self, batch_size: int, channel_count: int, point_count: int, side: int = PROMPT_SIDE) -> Tensor:
        """Return smooth noise (B, C, `side`, `side`), with `point_count` normal control points along each axis."""
        points = torch.randn(batch_size, channel_count, point_count, point_count, device=self._device)
        # `interpolate` has one GPU thread loop over the batch, so the interpolation is a matrix product.
        identity = torch.eye(point_count, device=self._device)[None, None]
        weights = interpolate(identity, (side, point_count), mode="bicubic", align_corners=True)[0, 0]
        return weights @ points @ weights.T

    def _make_grid(self, side: int) -> Tensor:
        """Return the (x, y) of cell centers from -1 to 1, as (1, `side`, `side`, 2)."""
        positions = (torch.arange(side, device=self._device) + 0.5) * (2 / side) - 1
        return torch.stack(torch.meshgrid(positions, positions, indexing="xy"), 2)[None]

    def _make_collages(self, images: Tensor, targets: Tensor) -> Tensor:
        """Fill each label of `targets` with a texture from `images`, for examples that have no objects."""
        batch_size, label_count = targets.shape[:2]
        crops = images[:, :, :TEXTURE_SIDE, :TEXTURE_SIDE]
        textures = torch.stack([crops.roll(label, 0) for label in range(label_count)], 1)
        colors = self._draw_uniform(0, 255, batch_size, 1, 3, 1, 1)
        colors = colors + self._draw_uniform(-70, 70, batch_size, label_count, 3, 1, 1)
        contrasts = self._draw_uniform(-0.5, 1.5, batch_size, 1, 1, 1, 1).clamp(0, 1)
        repeat_count = CROP_SIDE // TEXTURE_SIDE
        textures = torch.lerp(colors, textures, contrasts).repeat(1, 1, 1, repeat_count, repeat_count)
        shares = interpolate(targets, (CROP_SIDE, CROP_SIDE), mode="bilinear")
        noise = torch.randn_like(images) * self._draw_uniform(-10, 15, batch_size, 1, 1, 1).clamp(min=0)
        return (textures * shares[:, :, None]).sum(1) + noise

    def _jitter_colors(self, images: Tensor) -> Tensor:
        batch_size = len(images)
        gray = images.mean(1, keepdim=True)
        images = torch.lerp(gray, images, self._draw_uniform(0.4, 1.4, batch_size, 1, 1, 1))
        gains = self._draw_uniform(0.7, 1.25, batch_size, 1, 1, 1) * self._draw_uniform(0.9, 1.1, batch_size, 3, 1, 1)
        return (images * gains + self._draw_uniform(-20, 20, batch_size, 1, 1, 1)).clamp(0, 255)

    def _distort_grid(self, points: Tensor, batch_size: int) -> Tensor:
        """Return `points` warped by smooth fields, or snapped to a coarse grid, or both, or unchanged."""
        side = points.shape[1]
        cell_length = 2 / PROMPT_SIDE
        displacement = torch.zeros(batch_size, 2, side, side, device=self._device)
        for point_count, max_sigma in ((4, 4), (10, 8), (24, 2)):
            sigmas = self._draw_uniform(0, max_sigma * cell_length, batch_size, 1, 1, 1)
            displacement += sigmas * self._draw_field(batch_size, 2, point_count, side)
        strides = self._draw_uniform(2, 12, batch_size, 1, 1, 1) * cell_length
        snapped = torch.where(self._draw_flags(0.12, batch_size), ((points / strides).floor() + 0.5) * strides, points)
        return snapped + displacement.movedim(1, 3) * self._draw_flags(0.55, batch_size)

    def _degrade_masks(self, masks: Tensor) -> Tensor:
        """Give some `masks` a network's errors, such as rounded shapes and false regions, and some unknown cells."""
        batch_size, label_count = masks.shape[:2]
        is_present = masks.amax((2, 3), keepdim=True) > 0
        blurred = torch.lerp(
            _blur_planes(masks, 5), _blur_planes(masks, 13), self._draw_uniform(0, 1, batch_size, 1, 1, 1)
        )
        noise = self._draw_field(batch_size, label_count, 14) * self._draw_uniform(0, 0.28, batch_size, 1, 1, 1)
        scores = blurred + noise + self._draw_uniform(-0.3, 0.3, batch_size, label_count, 1, 1)
        sharpness = torch.where(self._draw_flags(0.35, batch_size), self._draw_uniform(3, 10, batch_size, 1, 1, 1), 100)
        predicted = (scores * sharpness).masked_fill(~is_present, -1e4).softmax(1)
        masks = torch.where(self._draw_flags(0.2, batch_size), predicted, masks)

        is_near_edge = blurred.amax(1, keepdim=True) < self._draw_uniform(0.5, 1, batch_size, 1, 1, 1)
        is_in_hole = self._draw_field(batch_size, 1, 8) > self._draw_uniform(-0.5, 2.5, batch_size, 1, 1, 1)
        is_unknown = (is_near_edge | is_in_hole) & self._draw_flags(0.08, batch_size)
        masks = masks * ~is_unknown
        return masks / masks.sum(1, keepdim=True).clamp(min=1e-6)

    def _draw_scribbles(self, targets: Tensor) -> Tensor:
        """Return 1 to `MAX_STROKES` curved strokes for each label of `targets`, clipped to that label."""
        batch_size, label_count = targets.shape[:2]
        shape = batch_size, label_count, MAX_STROKES, 1, 1
        is_inside = targets > 0.5
        candidates = is_inside[:, :, None, ::4, ::4].flatten(3)
        priorities = self._draw_uniform(0, 1, *shape[:3], candidates.shape[3]) * candidates
        center_indices = priorities.argmax(3).view(shape)
        positions = torch.arange(PROMPT_SIDE, device=self._device)
        x = positions - center_indices % (PROMPT_SIDE // 4) * 4
        y = positions[:, None] - center_indices // (PROMPT_SIDE // 4) * 4
        angles = self._draw_uniform(0, math.pi, *shape)
        along = x * angles.cos() + y * angles.sin()
        across = y * angles.cos() - x * angles.sin() + self._draw_uniform(-0.015, 0.015, *shape) * along.square()
        half_lengths = self._draw_uniform(1.2, 3.6, batch_size, 1, 1, 1, 1).exp() * self._draw_uniform(0.6, 1.4, *shape)
        half_widths = 0.7 + 4 * self._draw_uniform(0, 1, batch_size, 1, 1, 1, 1) ** 3
        is_drawn = self._draw_uniform(0, 1, *shape) < self._draw_uniform(0.1, 1, batch_size, label_count, 1, 1, 1)
        is_drawn[:, :, 0].fill_(True)
        strokes = (along.abs() < half_lengths * is_drawn) & (across.abs() < half_widths)
        # A hand-drawn stroke may cross its region's edge.
        is_near = max_pool2d(is_inside.float(), kernel_size=5, stride=1, padding=2) > 0
        marks = (strokes.any(2) & torch.where(self._draw_flags(0.25, batch_size), is_near, is_inside)).float()
        return marks / marks.sum(1, keepdim=True).clamp(min=1)


def _number_labels(class_ids: np.ndarray) -> np.ndarray:
    """Return uint8 labels that count from 1 by decreasing area, with 0 for unlabeled pixels."""
    areas = np.bincount(class_ids[::2, ::2].ravel(), minlength=256)[:255]
    return np.append(np.argsort(np.argsort(-areas)) + 1, 0).astype(np.uint8).take(class_ids)


def _blur_planes(planes: Tensor, side: int) -> Tensor:
    for kernel_size, padding in (((1, side), (0, side // 2)), ((side, 1), (side // 2, 0))):
        planes = avg_pool2d(planes, kernel_size, stride=1, padding=padding, count_include_pad=False)
    return planes


def _fill_unlabeled(labels: Tensor) -> Tensor:
    filled = labels.float()
    for _ in range(FILL_DISTANCE):
        filled = torch.where(filled == 0, max_pool2d(filled, kernel_size=3, stride=1, padding=1), filled)
    return filled.byte()
