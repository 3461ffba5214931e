import pytest
import torch
from torch.nn.functional import conv2d, interpolate

from crispseg.kernels.upsample import get_tap_matrix, sum_upsampled_taps


@pytest.mark.parametrize("size", [(1, 1), (3, 2)])
def test_sum_upsampled_taps_matches_convolution_of_upsampled_map(device, size):
    features = torch.randn(2, 5, *size)
    weight = torch.randn(64, 5, 3, 3)
    bias = torch.randn(64)
    # As in the network, an unused token precedes each image's pixels.
    tokens = torch.cat([torch.full((2, 1, 5), torch.nan), features.flatten(2).mT], 1)
    taps = (tokens @ get_tap_matrix(weight).T).to(device)[:, 1:].unflatten(1, size)
    expected = conv2d(interpolate(features, scale_factor=2, mode="bilinear"), weight, bias, padding=1).relu()
    output = sum_upsampled_taps(taps, bias.to(device))
    torch.testing.assert_close(output.cpu(), expected.movedim(1, 3))
