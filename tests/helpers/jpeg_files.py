"""JPEG files for the tests of decoding on the GPU."""

import io
from contextlib import nullcontext

from PIL import ExifTags, Image

from crispseg.models.imaging.baseline_jpeg import GpuDecodeError
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.inference import gpu_jpeg

from helpers.inputs import load_sample_image, require_test_data, to_guide
from helpers.server import encode_image

LIMITS = ImageLimits(10**8, 10**5)


def make_jpeg(size=(101, 70), mode="RGB", orientation=None, **options):
    """Return a JPEG of a sample image of `size` (width, height). `options` are those of `Image.save`."""
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    return encode_image(load_sample_image("astronaut", size).convert(mode), "JPEG", **options)


def read_display_p3_profile():
    return Image.open(require_test_data("images") / "heic/arrow.heic").info["icc_profile"]


class PillowDecoder:
    """Stands in for a `HardwareDecoder` on the CPU."""

    def open_session(self):
        return nullcontext(self.decode_files)

    def decode_files(self, files, sizes):
        try:
            images = [to_guide(Image.open(io.BytesIO(file)).convert("RGB")).contiguous() for file in files]
        except OSError:
            raise GpuDecodeError from None
        assert [image.shape[2:] for image in images] == sizes
        return images


def emulate_decoder_on_cpu(monkeypatch):
    get_decoder = gpu_jpeg.get_decoder
    monkeypatch.setattr(
        gpu_jpeg, "get_decoder", lambda device: PillowDecoder() if device.type == "cpu" else get_decoder(device)
    )


def cut_scan(file):
    """Return `file` with the second half of its scan missing, but still with its end marker."""
    return file[: (file.index(b"\xff\xda") + len(file)) // 2].rstrip(b"\xff") + b"\xff\xd9"
