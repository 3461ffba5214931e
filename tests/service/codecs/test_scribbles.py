import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.limits import ImageLimits
from crispseg.service.codecs.scribbles import read_scribbles

from helpers.server import encode_image

SIZE = (160, 120)
STROKES = ([(10, 20), (70, 50), (140, 30)], [(20, 100), (80, 75), (150, 110)], [(100, 10), (110, 60)])
COLORS = ((200, 30, 90), (0, 0, 0), (20, 128, 250))
PACKED_COLORS = [0x000000, 0x1480FA, 0xC81E5A]


def draw_strokes(mode, background, values, width=5, supersampling=1):
    """The third stroke crosses the first. With `supersampling`, edges are anti-aliased as in an image editor."""
    image = Image.new(mode, [length * supersampling for length in SIZE], background)
    for points, value in zip(STROKES, values, strict=True):
        scaled_points = [(x * supersampling, y * supersampling) for x, y in points]
        ImageDraw.Draw(image).line(scaled_points, value, width * supersampling)
    return image.resize(SIZE, Image.Resampling.BOX)


def read(image, ignore=None, format="PNG"):
    return read_scribbles(encode_image(image, format), ignore, ImageLimits(10**8, 10**5), lambda _: None)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize(
    ("mode", "ids", "ignore"), [("L", (1, 2, 3), 0), ("L", (0, 1, 2), 255), ("I;16", (0, 9, 900), 7)]
)
def test_read_scribbles_marks_every_pixel_of_hard_strokes(mode, ids, ignore, width):
    image = draw_strokes(mode, ignore, ids, width)
    scribbles, mapping = read(image, ignore)
    values = np.array(image).ravel()
    assert np.array_equal(scribbles.indices, np.flatnonzero(values != ignore))
    assert np.array_equal(mapping.values[scribbles.labels], values[scribbles.indices])


def test_read_scribbles_keeps_many_thin_strokes_with_adjacent_ids():
    ids = np.zeros((40, 40), np.uint8)
    ids[::2] = np.arange(1, 21)[:, None]
    scribbles, mapping = read(ids, 0)
    assert mapping.values.tolist() == list(range(1, 21))
    assert len(scribbles.indices) == 20 * 40


def test_read_scribbles_takes_a_transparent_palette_entry_as_unmarked():
    image = draw_strokes("P", 0, (1, 2, 3))
    image.putpalette([0, 0, 0, *np.ravel(COLORS)])
    image.info["transparency"] = 0
    _, mapping = read(image)
    assert mapping.values.tolist() == [1, 2, 3]
    assert mapping.colors.tolist() == list(map(list, COLORS))


@pytest.mark.parametrize("supersampling", [1, 4])
@pytest.mark.parametrize("alpha", [255, 128])
def test_read_scribbles_finds_the_colors_of_strokes_on_a_transparent_layer(supersampling, alpha):
    image = draw_strokes("RGBA", (0, 0, 0, 0), [(*color, alpha) for color in COLORS], supersampling=supersampling)
    scribbles, mapping = read(image)
    assert np.abs(mapping.colors - np.array(sorted(COLORS))).max() <= (alpha < 255)
    assert np.bincount(scribbles.labels).min() > 150


@pytest.mark.parametrize("blur_radius", [0, 1.5])
def test_read_scribbles_finds_the_colors_of_soft_strokes_on_white(blur_radius):
    image = draw_strokes("RGB", "white", COLORS, width=12, supersampling=4)
    _, mapping = read(image.filter(ImageFilter.GaussianBlur(blur_radius)), 0xFFFFFF)
    assert mapping.values.tolist() == PACKED_COLORS


@pytest.mark.parametrize("mode", ["L", "P"])
def test_read_scribbles_takes_ignore_as_a_color_in_a_gray_or_palette_file(mode):
    image = draw_strokes("L", 255, (0, 60, 120))
    scribbles, _ = read(image if mode == "L" else image.convert("RGB").quantize(), 0xFFFFFF)
    assert np.array_equal(scribbles.indices, np.flatnonzero(np.array(image) != 255))


def test_read_scribbles_keeps_adjacent_ids_in_anti_aliased_rgb_strokes():
    image = draw_strokes("RGBA", (0, 0, 0, 0), [(i, i, i, 255) for i in (1, 2, 3)], width=6, supersampling=4)
    assert read(image)[1].values.tolist() == [0x010101, 0x020202, 0x030303]


@pytest.mark.parametrize(
    ("image", "ignore", "format", "message"),
    [
        (draw_strokes("L", 255, (0, 1, 2)), None, "PNG", "no unmarked pixels.*most common value is 255"),
        (draw_strokes("L", 0, (1, 2, 3)), 255, "PNG", "no unmarked pixels.*most common value is 0"),
        (draw_strokes("LA", (9, 254), [(i, 255) for i in range(3)]), None, "PNG", "no unmarked pixels"),
        (Image.new("RGBA", SIZE), None, "PNG", "no strokes"),
        (Image.new("L", SIZE, 9), 9, "PNG", "no strokes"),
        (draw_strokes("RGB", "white", COLORS), 0xFFFFFF, "JPEG", "lossy JPEG"),
        (draw_strokes("RGB", "white", COLORS, width=1, supersampling=8), 0xFFFFFF, "PNG", "thin anti-aliased"),
    ],
)
def test_read_scribbles_refuses_ambiguous_files(image, ignore, format, message):
    with pytest.raises(InvalidInputError, match=message):
        read(image, ignore, format)


def test_scribbles_to_prediction_keeps_single_pixels_of_a_large_image():
    ids = np.zeros((1500, 2000), np.uint8)
    ids[[3, 700, 1499], [5, 1001, 1999]] = [1, 2, 3]
    values = read(ids, 0)[0].to_prediction().values
    assert values.shape == (360, 480)
    assert values[[0, 168, 359], [1, 240, 479]].tolist() == [0, 1, 2]
    assert np.count_nonzero(values != 3) == 3
