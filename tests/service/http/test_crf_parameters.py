import numpy as np

from helpers.server import decode_mask, encode_image, get_error_message, make_scene

IMAGE = encode_image(make_scene()[0])


def test_segment_without_crf_weights_gives_the_mask_of_the_network(server):
    expected = decode_mask(server.segment(IMAGE, iterations=0))
    assert (decode_mask(server.segment(IMAGE, bilateral_weight=0, spatial_weight=0)) == expected).mean() > 0.999


def test_segment_with_a_wide_spatial_kernel_erases_small_regions(server):
    mask = decode_mask(server.segment(IMAGE, bilateral_weight=0, spatial_weight=100, spatial_sigma_xy=500))
    assert np.unique(mask).tolist() == [0]


def test_segment_refuses_a_sigma_that_is_too_small_for_the_image(server):
    response = server.segment(encode_image(np.zeros((2, 50_000), np.uint8)), spatial_sigma_xy=0.1)
    assert "spatial_sigma_xy must be at least 0.2" in get_error_message(response, 422)
