"""Run while the image is built: downloads the default model's backbone, and compiles the CPU kernels."""

from crispseg.kernels.runtime.background_compile import compile_in_background
from crispseg.models.inference.warmup import compile_all_cpu_kernels
from crispseg.models.loading import load_model
from crispseg.models.outputs.warmup import warm_up_encoders
from crispseg.service.processes.codec_warmup import warm_up_scan_check
from crispseg.service.settings import Settings

settings = Settings()
compile_in_background([warm_up_encoders])
compile_all_cpu_kernels(load_model(settings.get_single_model(), "cpu", settings.crf_side), settings.max_labels)
warm_up_encoders()
warm_up_scan_check()
