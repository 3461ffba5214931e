"""Loads or compiles the CPU kernels that decode and encode, in the processes that serve HTTP. It needs no PyTorch."""

import io

import numpy as np
from PIL import Image

from crispseg.kernels.runtime.background_compile import compile_in_background
from crispseg.kernels.runtime.compile_notice import has_compiled_kernels
from crispseg.models.cpu_count import get_cpu_count
from crispseg.models.imaging.baseline_jpeg import MIN_SIDE, check_scan, parse_baseline_jpeg
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.masks import encode_mask_png
from crispseg.models.outputs.warmup import warm_up_encoders
from crispseg.service.settings import ResolvedSettings, Settings


def warm_up_codecs(settings: Settings) -> None:
    """Prepare the kernels of a default request under `settings`."""
    encode_mask_png(np.tri(8, dtype=np.uint8), LabelMapping.from_label_count(2))
    get_cpu_count()  # encoding a large mask needs it, and its first call imports joblib
    if isinstance(settings, ResolvedSettings) and settings.jpeg_decoder == "gpu":
        warm_up_scan_check()


def compile_other_encoders() -> None:
    """If this process found the kernel cache empty, start compiling every format's encoder in the background."""
    if has_compiled_kernels():
        compile_in_background([warm_up_encoders])


def warm_up_scan_check() -> None:
    """Prepare the kernel that checks a JPEG before the GPU decodes it."""
    file = io.BytesIO()
    Image.new("RGB", (MIN_SIDE, MIN_SIDE)).save(file, "JPEG")
    jpeg = parse_baseline_jpeg(file.getvalue(), ImageLimits.from_pillow())
    assert jpeg is not None
    check_scan(jpeg)
