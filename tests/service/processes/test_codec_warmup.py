import io

import numpy as np
from PIL import Image

from crispseg.kernels.runtime.numba_kernel import Kernel, flatten_arguments
from crispseg.models.imaging.baseline_jpeg import check_scan, parse_baseline_jpeg
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.masks import encode_mask_png
from crispseg.service.processes.codec_warmup import warm_up_codecs
from crispseg.service.settings import ResolvedSettings


def test_warm_up_codecs_covers_a_default_request_with_the_gpu_decoder(monkeypatch):
    variants = set()
    bind = Kernel._bind

    def record_variant(kernel, arguments):
        signature, _ = flatten_arguments(arguments)
        variants.add((kernel.function.__name__, signature))
        return bind(kernel, arguments)

    monkeypatch.setattr(Kernel, "_bind", record_variant)
    warm_up_codecs(ResolvedSettings.model_construct(jpeg_decoder="gpu"))
    warm_variants = set(variants)
    pixels = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    check_scan(parse_baseline_jpeg(file.getvalue(), ImageLimits.from_pillow()))
    encode_mask_png(pixels[..., 0] % 21, LabelMapping.from_label_count(21))
    assert variants == warm_variants
