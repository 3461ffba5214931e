"""Encodes a mask's connected regions as GeoJSON polygons."""

import json
import math

import numpy as np

from crispseg.kernels.host.contours import find_regions, format_rings, trace_rings
from crispseg.kernels.host.runs import find_runs, sum_runs
from crispseg.models.errors import InputTooLargeError, InvalidInputError
from crispseg.models.imaging.georeference import Georeference
from crispseg.models.imaging.orientation import unorient_array
from crispseg.models.outputs.label_mapping import LabelMapping

# These bound the output for a mask that is mostly noise, to a few hundred megabytes.
MAX_POLYGONS = 500_000
MAX_VERTICES = 10_000_000
# Map coordinates are rounded to this fraction of a pixel, or finer.
COORDINATE_PRECISION = 1e-4

_MAX_DECIMAL_COUNT = 17
_MAX_SCALED_COORDINATE = 1e18
_WGS_84 = 4326
_FEATURE = (
    b'{"type":"Feature","properties":{%b,"area":%d,%b"confidence":%.4g},'
    b'"geometry":{"type":"Polygon","coordinates":[%b]}}'
)


def encode_geojson(
    labels: np.ndarray, confidence: np.ndarray, label_mapping: LabelMapping, georeference: Georeference | None
) -> bytes:
    """Return a FeatureCollection with a polygon for each connected region of a selected class.

    Args:
        labels: uint8 or uint16 (H, W).
        confidence: uint8 (H, W).
        label_mapping: Names and selects the classes.
        georeference: The image's. If it has a transform, coordinates are on its map; otherwise they are pixels.

    Raises:
        InputTooLargeError: If there are more than `MAX_POLYGONS` or `MAX_VERTICES`.
        InvalidInputError: If `georeference` has no usable transform.
    """
    transform = None if georeference is None else georeference.compute_transform()
    header: dict[str, object] = {"type": "FeatureCollection"}
    if georeference is not None and transform is not None:
        labels = unorient_array(labels, georeference.orientation)
        confidence = unorient_array(confidence, georeference.orientation)
        header["crs"] = _describe_crs(georeference.find_epsg_code())

    runs = find_runs(labels)
    run_regions, region_count = find_regions(runs)
    region_labels = np.empty(region_count, np.uint16)
    region_labels[run_regions] = runs.labels
    is_selected = label_mapping.make_label_flags(label_mapping.get_selected_labels())
    regions = np.flatnonzero(is_selected[region_labels])
    _check_count(len(regions), MAX_POLYGONS, "polygons")
    rings = trace_rings(runs, run_regions, is_selected)
    _check_count(len(rings.vertices), MAX_VERTICES, "vertices")
    if transform is None:
        text, text_offsets = format_rings(rings, np.eye(2, 3), 0)
    else:
        text, text_offsets = format_rings(rings, transform, _count_decimals(transform, runs.size))

    areas = np.bincount(run_regions, runs.stops - runs.starts)[regions]
    confidences = np.bincount(run_regions, sum_runs(runs, confidence))[regions] / areas / 255
    pixel_area = None if transform is None else abs(float(np.linalg.det(transform[:, :2])))
    polygon_labels = region_labels[regions].tolist()
    class_properties = {label: _format_class(label, label_mapping) for label in set(polygon_labels)}
    offsets = text_offsets.tolist()
    features = []
    for index, (label, area, mean_confidence) in enumerate(
        zip(polygon_labels, areas.tolist(), confidences.round(4).tolist(), strict=True)
    ):
        map_area = b"" if pixel_area is None else b'"map_area":%.12g,' % (area * pixel_area)
        coordinates = text.data[offsets[index] : offsets[index + 1] - 1]
        features.append(_FEATURE % (class_properties[label], area, map_area, mean_confidence, coordinates))
    return b'{%b,"features":[%b]}' % (_format_members(header), b",".join(features))


def _check_count(count: int, limit: int, noun: str) -> None:
    if count > limit:
        raise InputTooLargeError(
            f"the mask has {count:,} {noun}; the limit is {limit:,}: select fewer classes, or set format to tiff"
        )


def _format_members(members: dict[str, object]) -> bytes:
    """Return the JSON object `members` without its braces."""
    return json.dumps(members, separators=(",", ":"))[1:-1].encode()


def _format_class(label: int, label_mapping: LabelMapping) -> bytes:
    return _format_members({"class": label_mapping.get_name(label), "class_id": label_mapping.get_id(label)})


def _describe_crs(epsg_code: int | None) -> dict[str, object] | None:
    """Return the `crs` member of GeoJSON 2008, which GDAL and QGIS read. Null means that the system is unknown."""
    if epsg_code is None:
        return None
    name = "urn:ogc:def:crs:OGC:1.3:CRS84" if epsg_code == _WGS_84 else f"urn:ogc:def:crs:EPSG::{epsg_code}"
    return {"type": "name", "properties": {"name": name}}


def _count_decimals(transform: np.ndarray, size: tuple[int, int]) -> int:
    """Return the number of decimal places that `COORDINATE_PRECISION` needs."""
    height, width = size
    pixel_side = np.hypot(*transform[:, :2]).min()
    decimal_count = max(0, math.ceil(-math.log10(pixel_side) - math.log10(COORDINATE_PRECISION)))
    max_coordinate = (np.abs(transform) @ (width, height, 1)).max()
    if decimal_count > _MAX_DECIMAL_COUNT or max_coordinate * 10.0**decimal_count > _MAX_SCALED_COORDINATE:
        raise InvalidInputError(
            f"the image's georeferencing has pixels of {pixel_side:g} at coordinates up to {max_coordinate:g}, "
            "which can't be told apart: correct its tags"
        )
    return decimal_count
