"""Reads TIFFs with tifffile, since Pillow misreads or rejects most that have deep samples or extra bands."""

import json
import math
import struct
from contextlib import suppress
from itertools import islice
from typing import IO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFileError, TiffPage

from crispseg.models.errors import MalformedInputError, UnsupportedFormatError
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.imaging.orientation import UPRIGHT
from crispseg.models.imaging.raster import OPAQUE_LEVELS, Raster, scale_alpha
from crispseg.models.imaging.readers import camera_raw
from crispseg.models.imaging.readers.base import ImageReader, make_header_error
from crispseg.models.imaging.readers.pillow import PillowReader
from crispseg.models.imaging.readers.tiff_segments import LOSSLESS_COMPRESSIONS, LOSSY_COMPRESSIONS, TiffSegments

# The full-size image and a camera's sensor data are among the first few pages, or the first few SubIFDs of one.
_MAX_SEARCHED_PAGES = 16
# An 8-bit RGB image takes about this much memory per pixel to decode.
_BYTES_PER_ORDINARY_PIXEL = 8
# A band labeled as alpha is data if more than this fraction of it is neither 0 nor its maximum.
_MAX_TRANSLUCENT_FRACTION = 0.5
_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_PILLOW_COMPRESSIONS = (
    *(compression for compression in LOSSLESS_COMPRESSIONS if compression != COMPRESSION.LERC),
    COMPRESSION.CCITTRLE,
    COMPRESSION.CCITTFAX3,
    COMPRESSION.CCITTFAX4,
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG,
)


def create_reader(file: IO[bytes], limits: ImageLimits, name: str) -> ImageReader:
    """Return a reader for the first full-size page of the TIFF in `file`. The errors are those of `open_image`."""
    page = find_main_page(file, name)
    if 0 in page.shaped:
        raise make_header_error("TIFF", name)
    limits.check_size(page.imagelength, page.imagewidth, name)
    _check_rows_are_not_pages(page, name)
    if _is_readable_as_raster(page):
        return TiffReader(page, limits, name)

    # Pillow converts the other color spaces (CMYK, Lab, YCbCr), and decodes fax and old-style JPEG compression.
    if page.compression in _PILLOW_COMPRESSIONS and not page.is_subifd:
        TiffSegments(page, range(page.samplesperpixel)).check_limits(limits, name)
        with suppress(MalformedInputError, SyntaxError):  # how Pillow reports a sample layout that it has no mode for
            return PillowReader(file, "TIFF", name, page.index)
    photometric, compression = (getattr(value, "name", value) for value in (page.photometric, page.compression))
    raise UnsupportedFormatError(
        f"the {name} is a kind of TIFF that isn't supported (photometric {photometric}, {page.samplesperpixel} samples "
        f"of {page.dtype}, compression {compression}): save it as gray or RGB, with deflate or LZW compression"
    )


def find_main_page(file: IO[bytes], name: str) -> TiffPage:
    """Return the first full-size page of the TIFF in `file`. Raises an `InputError` if it is damaged or camera raw."""
    pages = _read_pages(file, name)
    camera_raw.check_tiff_pages(pages, name)
    return next((page for page in pages if not page.is_reduced and not page.is_mask), pages[0])


def _read_pages(file: IO[bytes], name: str) -> list[TiffPage]:
    """Return the first pages, each followed by its SubIFDs."""
    pages = []
    # An unreadable page ends the search: editors leave dangling offsets after a valid first page.
    with suppress(TiffFileError, ValueError, IndexError, struct.error):
        # For these microscopy formats, tifffile would index every page in the file.
        tiff = TiffFile(file, name="image.tif", is_lsm=False, is_ndpi=False, is_scanimage=False)
        for page in islice(tiff.pages, _MAX_SEARCHED_PAGES):
            pages.append(page.aspage())
            pages.extend(subifd.aspage() for subifd in islice(page.pages or (), _MAX_SEARCHED_PAGES))
    if not pages:
        raise make_header_error("TIFF", name)
    return pages


def _check_rows_are_not_pages(page: TiffPage, name: str) -> None:
    """Reject what `tifffile.imwrite` makes of an (H, W, bands) array by default, unless it has 3 or 4 bands."""
    try:
        height, width, band_count = map(int, json.loads(page.shaped_description or "")["shape"])
    except (ValueError, TypeError, KeyError):
        return
    if page.shape == (width, band_count) and 2 * band_count <= min(height, width):
        raise UnsupportedFormatError(
            f"the {name} holds an array of shape {(height, width, band_count)} as {height} pages, one for each row: "
            "save it with photometric='minisblack' and planarconfig='contig'"
        )


def _is_readable_as_raster(page: TiffPage) -> bool:
    if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(page.bitspersample, int):
        return False
    if page.compression not in LOSSLESS_COMPRESSIONS + LOSSY_COMPRESSIONS:
        return False
    if page.compression == COMPRESSION.LERC and (page.predictor != 1 or page.bitspersample % 8):
        return False
    if page.photometric == PHOTOMETRIC.YCBCR:  # which the JPEG decoder converts to RGB
        return page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3
    if page.photometric == PHOTOMETRIC.PALETTE:
        return page.colormap is not None and page.dtype.kind in "bu" and page.bitspersample <= 16
    return page.photometric in (*_GRAY_PHOTOMETRICS, PHOTOMETRIC.RGB)


class TiffReader(ImageReader):
    """Reads a gray, palette, RGB or multi-band page. The first three bands are RGB; of two, the first is gray."""

    def __init__(self, page: TiffPage, limits: ImageLimits, name: str) -> None:
        super().__init__("TIFF", page.imagelength, page.imagewidth)
        self._page = page
        self._alpha_band = _find_alpha_band(page)
        self.may_have_alpha = self._alpha_band is not None
        bands = [band for band in range(page.samplesperpixel) if band != self._alpha_band]
        is_color = len(bands) >= 3 and page.photometric != PHOTOMETRIC.PALETTE
        self._color_band_count = 3 if is_color else 1
        bands = bands[: self._color_band_count]
        if self._alpha_band is not None:
            bands.append(self._alpha_band)
        self._segments = TiffSegments(page, bands)
        self._segments.check_limits(limits, name)
        memory_cost = math.ceil(self._segments.peak_bytes / _BYTES_PER_ORDINARY_PIXEL)
        self.pixel_cost = min(max(self.pixel_cost, memory_cost), limits.max_pixels)

    def decode(self) -> Raster:
        page = self._page
        no_data = _read_no_data(page)
        bands = self._segments.read_bands()
        if page.bitspersample < 8 and page.photometric != PHOTOMETRIC.PALETTE:
            bands = bands * np.uint8(255 // (2**page.bitspersample - 1))
        values = bands[..., : self._color_band_count]
        white_is_zero = page.photometric == PHOTOMETRIC.MINISWHITE and 262 in page.tags  # tifffile's default if absent
        if page.bitspersample == 1 and page.is_shaped:  # tifffile labels a boolean array white-is-zero by default
            white_is_zero = False
        if white_is_zero and page.bitspersample < 8:  # as Pillow does for a fax
            values = 255 - values
            white_is_zero = False
        alpha = None if self._alpha_band is None else _convert_alpha_band(bands[..., -1])
        return Raster(
            values,
            alpha,
            palette=_read_palette(page),
            orientation=self.read_orientation(),
            icc_profile=page.iccprofile,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            white_is_zero=white_is_zero,
            no_data=no_data,
            omitted_band_count=page.samplesperpixel - self._color_band_count - (alpha is not None),
        )

    def is_lossy(self) -> bool:
        return self._page.compression in LOSSY_COMPRESSIONS

    def read_orientation(self) -> int:
        return self._page.tags.valueof("Orientation", UPRIGHT)


def _find_alpha_band(page: TiffPage) -> int | None:
    first_extra_band = page.samplesperpixel - len(page.extrasamples)
    for band, meaning in enumerate(page.extrasamples, first_extra_band):
        if band > 0 and meaning in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA):
            return band
    if page.photometric == PHOTOMETRIC.RGB and first_extra_band == 4:  # OpenCV writes RGBA with no ExtraSamples tag
        return 3
    return None


def _convert_alpha_band(band: np.ndarray) -> np.ndarray | None:
    """Return `band` as uint8, or None if it is data: writers label any fourth band as alpha, even near infrared."""
    max_alpha = float(np.fmax.reduce(band, axis=None))
    translucent_count = np.count_nonzero((band > 0) & (band < max_alpha))
    if translucent_count > _MAX_TRANSLUCENT_FRACTION * band.size:
        return None
    if band.dtype == np.uint8:
        return band
    return scale_alpha(band, int(max_alpha)) if max_alpha in OPAQUE_LEVELS else None


def _read_palette(page: TiffPage) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    entries: np.ndarray = page.colormap.T[: 2**page.bitspersample]
    if entries.max() > 255:  # the entries should have 16 bits, but some writers store 8
        entries = entries >> 8
    return np.pad(entries.astype(np.uint8), ((0, 2**page.bitspersample - len(entries)), (0, 0)))


def _read_no_data(page: TiffPage) -> float | None:
    try:
        return float(page.tags.valueof("GDAL_NODATA"))
    except (TypeError, ValueError):
        return None
