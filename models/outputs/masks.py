"""Encodes a mask of class ids as a PNG, a TIFF or a NumPy array."""

import io

import numpy as np
import tifffile

from crispseg.kernels.host.runs import fill_runs, find_runs
from crispseg.models.imaging.georeference import Georeference
from crispseg.models.imaging.orientation import UPRIGHT, unorient_array
from crispseg.models.imaging.palette import unpack_colors
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.png import encode_png
from crispseg.models.outputs.strips import get_strip_height, map_strips
from crispseg.models.outputs.zlib_stream import ZLIB_HEADER, compress_segment, make_trailer

TIFF_DESCRIPTION = "crispseg mask"

_ORIENTATION_TAG = 274
_GDAL_NO_DATA_TAG = 42113


def encode_mask_png(labels: np.ndarray, label_mapping: LabelMapping) -> bytes:
    """Return the mask as a PNG, in the color type `label_mapping.mode`. Gray ids must fit in 16 bits."""
    samples = _compute_samples(labels, label_mapping)
    if samples.itemsize > 1 or samples.dtype.kind != "u":
        samples = samples.astype(np.uint16, copy=False)
    return encode_png(samples, _get_palette(label_mapping))


def encode_mask_tiff(labels: np.ndarray, label_mapping: LabelMapping, georeference: Georeference | None) -> bytes:
    """Return the mask as a deflate-compressed TIFF, with the image's `georeference` if it has one."""
    tags: list[tuple] = []
    if georeference is not None:
        # GIS programs ignore the orientation, so the mask is stored as its image is.
        labels = unorient_array(labels, georeference.orientation)
        tags += [(code, tag.data_type, len(tag.value), tag.value, True) for code, tag in georeference.tags.items()]
        if georeference.orientation != UPRIGHT:
            tags.append((_ORIENTATION_TAG, "H", 1, georeference.orientation, True))
    no_data_id = label_mapping.find_no_data_id()
    if no_data_id is not None and label_mapping.mode != "RGB":
        tags.append((_GDAL_NO_DATA_TAG, "s", 0, str(no_data_id), True))
    samples = _compute_samples(labels, label_mapping)
    if samples.itemsize == 8 and np.abs(label_mapping.make_id_table()).max() <= np.iinfo(np.int32).max:
        samples = samples.astype(np.int32)  # few programs read 64-bit TIFFs
    palette = _get_palette(label_mapping)
    colormap = None if palette is None else np.pad(palette, ((0, 256 - len(palette)), (0, 0))).T * np.uint16(257)
    row_bytes = samples[0].nbytes
    strips = map_strips(lambda rows: _compress_strip(samples[rows]), len(samples), row_bytes)
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        iter(strips),
        shape=samples.shape,
        dtype=samples.dtype,
        photometric={"P": "palette", "gray": "minisblack", "RGB": "rgb"}[label_mapping.mode],
        colormap=colormap,
        compression="adobe_deflate",
        predictor="horizontal" if row_bytes > samples.shape[1] else None,
        rowsperstrip=get_strip_height(row_bytes),
        description=TIFF_DESCRIPTION,
        software=False,
        metadata=None,
        extratags=tags,
    )
    return file.getvalue()


def encode_npy(array: np.ndarray) -> bytes:
    """Return `array` as a .npy file."""
    array = np.ascontiguousarray(array)
    # The header is written separately because `np.save` would copy the array twice.
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return b"".join([header.getvalue(), array.data])


def _compute_samples(labels: np.ndarray, label_mapping: LabelMapping) -> np.ndarray:
    if label_mapping.mode == "RGB":
        return fill_runs(find_runs(labels), unpack_colors(label_mapping.make_id_table()))
    ids = label_mapping.get_ids(labels)
    return ids.astype(np.uint8, copy=False) if label_mapping.mode == "P" else ids


def _get_palette(label_mapping: LabelMapping) -> np.ndarray | None:
    if label_mapping.mode != "P":
        return None
    return label_mapping.colors if label_mapping.palette is None else label_mapping.palette


def _compress_strip(samples: np.ndarray) -> bytes:
    """Return a zlib stream. Pixels of several bytes go through TIFF's horizontal predictor, which makes runs zero."""
    if samples[0, 0].nbytes > 1:
        samples = np.diff(samples, axis=1, prepend=samples.dtype.type(0))
    segment = compress_segment(np.ascontiguousarray(samples).view(np.uint8))
    return b"".join([ZLIB_HEADER, segment.blocks, make_trailer([segment])])
