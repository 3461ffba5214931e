"""Sets the strength of the CRF on images that the network wasn't trained on."""

import copy
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from crispseg.models.crf_rnn import CrfRnn
from crispseg.models.data.dataset import Sample
from crispseg.models.evaluation import ConfusionMatrix, compute_boundary_band
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.networks.base import Network
from crispseg.models.serialization import ModelConfig

# Factors on both of the CRF's weights, where 0 is the network alone. The first wins a tie.
STRENGTHS = (1, 0.5, 0.25, 2, 0)


@contextmanager
def _cache_outputs(network: Network) -> Iterator[None]:
    """Make `network` compute its output once for each distinct input, until the context exits."""
    outputs: dict[tuple[object, ...], Tensor] = {}
    compute_score_rows = network.compute_score_rows

    def compute_with_cache(images: Tensor, dtype: torch.dtype) -> Tensor:
        key = images.shape, dtype, hashlib.sha256(images.cpu().contiguous().numpy()).digest()
        if key not in outputs:
            outputs[key] = compute_score_rows(images, dtype)
        return outputs[key].clone()

    network.compute_score_rows = compute_with_cache  # type: ignore[method-assign]
    try:
        yield
    finally:
        del network.compute_score_rows


def _scale_crf(crf: CrfRnn, strength: float) -> CrfRnn:
    scaled = copy.deepcopy(crf).requires_grad_(False)
    scaled.compatibility_matrix.mul_(strength)
    if strength == 0:
        scaled.iterations = 0
    return scaled


def score_strengths(model: Segmenter, samples: Iterable[Sample]) -> list[float]:
    """Return the mIoU of `model` on `samples` for each of STRENGTHS. The network sees each sample once."""
    candidates = [
        Segmenter(model.name, model.classes, model.network, _scale_crf(model.crf, strength), model.device)
        for strength in STRENGTHS
    ]
    matrices = [ConfusionMatrix(len(model.classes), model.device) for _ in STRENGTHS]
    for pixels, target_array in samples:
        target = torch.from_numpy(target_array).to(model.device)
        band = compute_boundary_band(target)
        with _cache_outputs(model.network):
            for candidate, matrix in zip(candidates, matrices, strict=True):
                matrix.add_image(target, band, candidate.segment([pixels])[0])
    return [matrix.compute_score().mean for matrix in matrices]


def apply_best_strength(config: ModelConfig, scores: Sequence[float]) -> ModelConfig:
    """Return `config` with the CRF weights that give the best mIoU, or with no iterations if the CRF only lowers it.

    `scores` are from `score_strengths`. If they are NaN, as without a labeled pixel, `config` is returned unchanged.
    """
    if math.isnan(scores[0]):
        return config
    strength = STRENGTHS[scores.index(max(scores))]
    if strength == 0:
        return config.model_copy(update={"iterations": 0})
    crf = replace(
        config.crf,
        bilateral_weight=strength * config.crf.bilateral_weight,
        spatial_weight=strength * config.crf.spatial_weight,
    )
    return config.model_copy(update={"crf": crf})
