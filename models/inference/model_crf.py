"""A model's CRF in the form that inference uses."""

from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from crispseg.kernels.crf.mean_field import pad_matrices
from crispseg.kernels.scores import get_padded_label_count
from crispseg.kernels.sparse_crf import policy
from crispseg.models.crf_rnn import CrfRnn
from crispseg.models.inference.approximate_crf import ApproximateCrf, create_approximate_crf
from crispseg.models.inference.crf import TermParams, scale_term_params
from crispseg.models.inference.geometry import CACHE_SIZE
from crispseg.models.inference.jobs import SegmentJob
from crispseg.models.inference.scale import Scale


class ModelCrf:
    """The parameters of a `CrfRnn`, copied when this is created.

    Attributes:
        matrices: The label compatibility matrix of each term, padded; None for the Potts model.
        approximation: None if the CRF has no approximation, so that every job runs exact mean field.
    """

    def __init__(self, crf: CrfRnn, device: torch.device, dtype: torch.dtype) -> None:
        """Prepare `crf` for scores of `dtype` on `device`."""
        row_width = get_padded_label_count(crf.num_labels)
        matrices = crf.get_matrices().detach().cpu()
        self.matrices: Tensor | None = None
        # A job's weight for a term replaces the mean of that term's diagonal.
        self._weight_units = [1.0, 1.0]
        if torch.equal(matrices, matrices[:, :1, :1] * torch.eye(matrices.shape[1])):
            spatial_weight, bilateral_weight = matrices[:, 0, 0].tolist()
        else:
            spatial_weight = bilateral_weight = 1
            self.matrices = pad_matrices(matrices, row_width, dtype).to(device)
            self._weight_units = matrices.diagonal(dim1=1, dim2=2).mean(1).tolist()
        self._params = replace(
            crf.get_params().to_numbers(), spatial_weight=spatial_weight, bilateral_weight=bilateral_weight
        )
        self._get_default_params = lru_cache(CACHE_SIZE)(partial(scale_term_params, self._params))
        self.approximation: ApproximateCrf | None = None
        is_supported = crf.params.normalization == "symmetric" and row_width <= policy.MAX_ROW_WIDTH
        if is_supported and policy.can_prune_labels(matrices):
            self.approximation = create_approximate_crf(
                device, row_width, policy.compute_strength(matrices), self.matrices
            )

    def get_term_params(self, job: SegmentJob, scale: Scale) -> TermParams:
        """Return the job's parameters on the CRF's grid of `scale`."""
        if not job.crf_overrides:
            return self._get_default_params(scale.sigma_scale)
        overrides = dict(job.crf_overrides)
        for name, unit in zip(("spatial_weight", "bilateral_weight"), self._weight_units, strict=True):
            if name in overrides and unit > 0:
                overrides[name] /= unit
        points_per_pixel = max(scale.grids.crf_size) / max(job.size)
        params = self._params.scale_sigma_xy(scale.sigma_scale / points_per_pixel)
        return scale_term_params(replace(params, **overrides), points_per_pixel)  # type: ignore[arg-type]
