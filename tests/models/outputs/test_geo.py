"""GeoJSON and GeoTIFF outputs, read back by GDAL (through rasterio) and GEOS (through shapely)."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from crispseg.models.errors import InputTooLargeError, InvalidInputError
from crispseg.models.imaging.orientation import orient_array
from crispseg.models.imaging.readers.tiff_georeference import read_georeference
from crispseg.models.loading import load_model
from crispseg.models.outputs import geojson, strips
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.masks import encode_mask_tiff

from helpers.scenes import SCENE_MODEL, make_checkerboard

rasterio = pytest.importorskip("rasterio")
features = pytest.importorskip("rasterio.features")
shapely = pytest.importorskip("shapely")

Affine = rasterio.Affine
LABEL_MAPPING = LabelMapping.from_label_count(3, ("background", 'a "b"', "c"))
# Noise has many holes, and many pixels that touch only at a corner.
NOISE = np.random.default_rng(0).choice(3, (40, 53), p=[0.6, 0.3, 0.1]).astype(np.uint8)
CONFIDENCE = np.random.default_rng(1).integers(256, size=NOISE.shape, dtype=np.uint8)
UTM = Affine(0.3, 0, 500_000.1, 0, -0.3, 4_649_776.2)
ROTATED = UTM @ Affine.rotation(33)


def make_geotiff(pixels=NOISE[..., None], area_or_point="Area", **profile):
    height, width, band_count = pixels.shape
    with rasterio.MemoryFile() as file:
        with file.open("GTiff", width, height, band_count, dtype="uint8", **profile) as dataset:
            dataset.update_tags(AREA_OR_POINT=area_or_point)
            dataset.write(pixels.transpose(2, 0, 1))
        return file.read()


def make_collection(labels=NOISE, image=None, label_mapping=LABEL_MAPPING):
    georeference = image and read_georeference(image)
    return json.loads(geojson.encode_geojson(labels, np.resize(CONFIDENCE, labels.shape), label_mapping, georeference))


def rasterize(collection, shape, transform):
    shapes = [(feature["geometry"], feature["properties"]["class_id"]) for feature in collection["features"]]
    return features.rasterize(shapes, shape, fill=99, transform=transform)


@pytest.mark.parametrize("labels", [NOISE, NOISE[:1], NOISE[:, :1], NOISE[:1, :1], NOISE.astype(np.uint16)])
def test_encode_geojson_gives_a_valid_polygon_for_each_region(labels):
    collection = make_collection(labels)
    assert "crs" not in collection
    assert len(collection["features"]) == sum(ndimage.label(labels == label)[1] for label in range(3))
    np.testing.assert_array_equal(rasterize(collection, labels.shape, Affine.identity()), labels)
    for feature in collection["features"]:
        polygon = shapely.geometry.shape(feature["geometry"])
        properties = feature["properties"]
        assert polygon.is_valid
        assert polygon.area == properties["area"]
        assert properties["class"] == LABEL_MAPPING.names[properties["class_id"]]


def test_encode_geojson_reports_each_selected_regions_confidence():
    collection = make_collection(label_mapping=LABEL_MAPPING.select_classes("c"))
    regions, region_count = ndimage.label(NOISE == 2)
    expected = ndimage.mean(CONFIDENCE / 255, regions, range(1, region_count + 1))
    actual = [feature["properties"]["confidence"] for feature in collection["features"]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert make_collection(NOISE * 0, label_mapping=LABEL_MAPPING.select_classes("c"))["features"] == []


@pytest.mark.parametrize(
    ("profile", "expected_crs"),
    [
        ({"crs": "EPSG:32633", "transform": UTM}, "EPSG:32633"),
        ({"crs": "EPSG:32633", "transform": UTM, "area_or_point": "Point"}, "EPSG:32633"),
        ({"crs": "EPSG:2056", "transform": ROTATED, "area_or_point": "Point", "endianness": "big"}, "EPSG:2056"),
        ({"crs": "EPSG:3857", "transform": Affine(2, 0, -50, 0, 2, -40), "bigtiff": "yes"}, "EPSG:3857"),
        ({"crs": "EPSG:4326", "transform": Affine(2.7e-7, 0, -122.4, 0, -2.7e-7, 0.000005)}, "OGC:CRS84"),
        ({"crs": "+proj=laea +lat_0=47 +lon_0=9 +ellps=GRS80 +units=m", "transform": ROTATED}, None),
    ],
)
def test_geo_outputs_align_with_geotiff(profile, expected_crs):
    image = make_geotiff(**profile)
    transform = profile["transform"]
    collection = make_collection(image=image)
    actual_crs = collection["crs"] and rasterio.CRS.from_user_input(collection["crs"]["properties"]["name"])
    assert actual_crs == (expected_crs and rasterio.CRS.from_user_input(expected_crs))
    np.testing.assert_array_equal(rasterize(collection, NOISE.shape, transform), NOISE)
    polygons = [shapely.geometry.shape(feature["geometry"]) for feature in collection["features"]]
    assert any(polygon.interiors for polygon in polygons)
    for polygon, feature in zip(polygons, collection["features"], strict=True):
        assert polygon.is_valid
        assert polygon.exterior.is_ccw
        assert not any(ring.is_ccw for ring in polygon.interiors)
        assert polygon.area == pytest.approx(feature["properties"]["map_area"], rel=1e-3, abs=0)
    corners = np.array(~transform @ tuple(shapely.get_coordinates(polygons).T))
    np.testing.assert_allclose(corners, corners.round(), rtol=0, atol=1e-3)

    output = encode_mask_tiff(NOISE, LABEL_MAPPING, read_georeference(image))
    with rasterio.open(io.BytesIO(image)) as expected, rasterio.open(io.BytesIO(output)) as actual:
        assert (actual.crs, actual.transform) == (expected.crs, expected.transform)
        assert actual.colormap(1)[1][:3] == (128, 0, 0)
        np.testing.assert_array_equal(actual.read(1), NOISE)


@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_geo_outputs_follow_stored_pixels_of_oriented_image(orientation):
    tags = [(33550, "d", 3, (0.3, 0.3, 0)), (33922, "d", 6, (0, 0, 0, UTM.c, UTM.f, 0)), (274, "H", 1, orientation)]
    file = io.BytesIO()
    tifffile.imwrite(file, NOISE, extratags=tags)
    upright = orient_array(NOISE, orientation)
    np.testing.assert_array_equal(rasterize(make_collection(upright, file.getvalue()), NOISE.shape, UTM), NOISE)
    output = encode_mask_tiff(upright, LABEL_MAPPING, read_georeference(file.getvalue()))
    np.testing.assert_array_equal(rasterio.open(io.BytesIO(output)).read(1), NOISE)
    np.testing.assert_array_equal(Image.open(io.BytesIO(output)), upright)


def test_geo_outputs_use_control_points():
    corners = [(0, 0), (53, 0), (0, 40), (53, 40)]
    points = [rasterio.control.GroundControlPoint(y, x, *ROTATED @ (x, y)) for x, y in corners]
    collection = make_collection(image=make_geotiff(crs="EPSG:32633", gcps=points))
    np.testing.assert_array_equal(rasterize(collection, NOISE.shape, ROTATED), NOISE)
    points[0].x += 5
    warped_image = make_geotiff(crs="EPSG:32633", gcps=points)
    with pytest.raises(InvalidInputError, match="control points"):
        make_collection(image=warped_image)
    output = encode_mask_tiff(NOISE, LABEL_MAPPING, read_georeference(warped_image))
    assert [point.x for point in rasterio.open(io.BytesIO(output)).gcps[0]] == [point.x for point in points]


@pytest.mark.parametrize("limit", ["MAX_POLYGONS", "MAX_VERTICES"])
def test_encode_geojson_refuses_too_complex_a_mask(monkeypatch, limit):
    monkeypatch.setattr(geojson, limit, 10)
    with pytest.raises(InputTooLargeError, match="the limit is 10"):
        make_collection()


@pytest.mark.parametrize(
    ("ids", "mode"),
    [(np.uint16([0, 300, 9]), "gray"), (np.int32([-7, 0, 2**30]), "gray"), (np.uint32([0, 255, 2**20]), "RGB")],
)
def test_encode_mask_tiff_stores_wide_ids(monkeypatch, ids, mode):
    monkeypatch.setattr(strips, "STRIP_BYTES", 1000)
    output = encode_mask_tiff(NOISE, LabelMapping(None, np.zeros((3, 3), np.uint8), ids, mode), None)
    samples = tifffile.imread(io.BytesIO(output))
    np.testing.assert_array_equal(samples @ (65536, 256, 1) if mode == "RGB" else samples, ids[NOISE])


def test_encode_mask_tiff_marks_unselected_pixels_as_no_data():
    georeference = read_georeference(make_geotiff(crs="EPSG:32633", transform=UTM))
    output = encode_mask_tiff(NOISE, LABEL_MAPPING.select_classes("background,c"), georeference)
    np.testing.assert_array_equal(rasterio.open(io.BytesIO(output)).read_masks(1) == 0, NOISE == 1)


def test_predict_outputs_keep_the_files_georeferencing(tmp_path):
    pixels, _ = make_checkerboard(48, 64, square_side=16)
    path = tmp_path / "scene.tif"
    path.write_bytes(make_geotiff(pixels, crs="EPSG:32633", transform=ROTATED))
    (segmented,) = load_model(SCENE_MODEL, "cpu").predict([path])
    np.testing.assert_array_equal(rasterize(segmented.to_geojson(), (48, 64), ROTATED), segmented.mask)
    assert np.array(segmented.to_cutout())[8, [8, 24]].tolist() == [[0, 0, 0, 0], [255, 0, 0, 255]]
    segmented.save_tiff(tmp_path / "mask.tif")
    with rasterio.open(tmp_path / "mask.tif") as dataset:
        assert dataset.transform == ROTATED
        np.testing.assert_array_equal(dataset.read(1), segmented.mask)


def test_predict_ignores_georeferencing_of_resized_image(tmp_path):
    path = tmp_path / "scene.tif"
    path.write_bytes(make_geotiff(np.zeros((48, 64, 3), np.uint8), crs="EPSG:32633", transform=ROTATED))
    with Image.open(path) as image, Image.open(path) as thumbnail:
        thumbnail.thumbnail((32, 32))
        results = list(load_model(SCENE_MODEL, "cpu").predict([image, thumbnail]))
    assert ["crs" in result.to_geojson() for result in results] == [True, False]


def test_encode_mask_tiff_narrows_int64_ids():
    label_mapping = replace(LABEL_MAPPING, values=np.array([0, -1, 70_000], np.int64), mode="gray")
    mask = np.array(Image.open(io.BytesIO(encode_mask_tiff(NOISE, label_mapping, None))))
    np.testing.assert_array_equal(mask, label_mapping.values[NOISE])
