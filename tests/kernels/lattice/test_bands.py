import math

import numpy as np

from crispseg.kernels.lattice.cpu import bands


def test_split_into_bands_lists_each_point_once_in_its_band(monkeypatch):
    monkeypatch.setattr(bands, "MIN_BAND_POINTS", 50)
    shapes = [(1, 1), (130, 21), (3, 500), (700, 1), (333,), (4, 5, 13)]
    ranges, points = bands.split_into_bands(shapes)
    first_point = 0
    for _, start_block, stop_block, point_count in ranges:
        band_points = points[start_block:stop_block].ravel()
        assert sorted(band_points[:point_count]) == list(range(first_point, first_point + point_count))
        assert (band_points[point_count:] == band_points[point_count - 1]).all()
        first_point += point_count
    assert np.bincount(ranges[:, 0], ranges[:, 3]).tolist() == [math.prod(shape) for shape in shapes]
    assert len(ranges) > len(shapes)
