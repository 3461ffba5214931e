"""Inputs and comparisons that several test files use."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from crispseg.kernels.crf import CrfParams

REPOSITORY_ROOT = Path(__file__).parents[2]
TEST_DATA_DIRECTORY = Path(os.environ.get("CRISPSEG_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))

# No round numbers, so that no pixel lies on a simplex's face, where rounding picks the side.
SMALL_SIGMA_PARAMS = CrfParams(bilateral_sigma_xy=7.3, bilateral_sigma_color=11.7, spatial_sigma_xy=2.1)
PRECISIONS = [(torch.float32, 1e-5), (torch.float16, 2e-3)]


def require_test_data(name):
    """Return the path of `name` in the test data, or skip the test if it is absent."""
    if not (TEST_DATA_DIRECTORY / name).exists():
        pytest.skip(f"needs {name} from the test data; set CRISPSEG_TEST_DATA to its directory")
    return TEST_DATA_DIRECTORY / name


def load_sample_image(name="astronaut", size=None):
    """Return one of scikit-image's public-domain images as a Pillow image, resized to `size` (width, height)."""
    image = Image.fromarray(getattr(skimage.data, name)())
    return image.resize(size, Image.Resampling.LANCZOS) if size else image


def to_guide(image):
    """Return an RGB Pillow image as a uint8 tensor (1, 3, H, W)."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]


def make_coarse_logits(label_count, height, width, batch_size=1):
    """Return smooth logits (B, L, H, W) like a strided network's, in which every label wins somewhere."""
    coarse = 3 * torch.randn(batch_size, label_count, height // 24 + 2, width // 24 + 2)
    return torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")


def make_crf_inputs(device, label_count=3, shape=(6, 7), batch_size=1, channel_count=3):
    """Return random logits (B, L, *shape) and a low-contrast uint8 guide (B, C, *shape)."""
    logits = torch.randn(batch_size, label_count, *shape)
    guide = torch.randint(60, (batch_size, channel_count, *shape), dtype=torch.uint8)
    return logits.to(device), guide.to(device)


def get_relative_error(actual, expected):
    """Return ‖actual - expected‖ / ‖expected‖. Fail if that isn't finite, since `max` and `>` would hide a NaN."""
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    error = float((actual - expected).norm() / expected.norm())
    assert math.isfinite(error), f"the relative error is {error}: an input isn't finite, or `expected` is all zeros"
    return error


def get_agreement(first, second):
    """Return the fraction of elements that are equal in two arrays of one shape."""
    first, second = (torch.as_tensor(x).cpu() for x in (first, second))
    assert first.shape == second.shape
    return float((first == second).double().mean())


def get_cosine(first, second):
    """Return the cosine of the angle between two tensors of one shape."""
    assert first.shape == second.shape
    return float(torch.cosine_similarity(first.detach().cpu().flatten(), second.detach().cpu().flatten(), 0, eps=0))
