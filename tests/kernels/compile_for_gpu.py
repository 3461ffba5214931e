"""Compiles every Triton kernel instead of launching it, and prints its name. Needs no GPU.

The other tests run the kernels under Triton's interpreter, which accepts Python that the compiler rejects.
"""

import inspect
import re

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from crispseg.kernels.color import adjust_hsv_in_yiq
from crispseg.kernels.color.cuda_primaries import convert_primaries
from crispseg.kernels.crf import CrfParams, dense_crf, run_crf
from crispseg.kernels.downsample import downsample
from crispseg.kernels.downsample.cuda_batch import resize_batch
from crispseg.kernels.lattice.cuda import capture
from crispseg.kernels.median import median3x3_downsample
from crispseg.kernels.runtime import dispatch
from crispseg.kernels.runtime.launch_recording import record_events
from crispseg.kernels.runtime.triton_launcher import TritonKernel
from crispseg.kernels.scores import AxisMapping, resample, resample_argmax
from crispseg.kernels.sparse_crf.cuda import Geometry, SparseCrf, SparseCrfImage
from crispseg.kernels.sparse_crf.policy import get_thresholds
from crispseg.kernels.transformer import add_and_normalize, compute_attention
from crispseg.kernels.transformer.encoder import Encoder
from crispseg.kernels.transformer.weights import Layer, Linear
from crispseg.kernels.upsample import sum_upsampled_taps

H100 = GPUTarget("cuda", 90, 32)
RTX_3090 = GPUTarget("cuda", 86, 32)
TILED_KERNEL = "slice_softmax_splat_kernel"  # runs only on Ampere and later cards
MAX_TILED_SHARED_MEMORY_BYTES = 99 * 1024  # an RTX 3090's
MAX_SHARED_MEMORY_BYTES = 64 * 1024  # a T4's


def get_triton_type_name(dtype):
    """Return the name that a Triton signature has for a PyTorch or Triton dtype, such as fp16 or u8."""
    return str(dtype).removeprefix("torch.").replace("float", "fp").replace("uint", "u").replace("int", "i")


def compile_kernel(kernel, arguments, target=H100):
    """Return the `TritonKernel` `kernel` compiled for `arguments`, whose tensors are taken to be aligned."""
    signature = {}
    constants = {}
    attributes = {}
    parameters = inspect.signature(kernel.jit.fn).parameters.values()
    for index, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
        if argument is None or parameter.annotation is tl.constexpr:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = argument
        elif torch.is_tensor(argument):
            signature[parameter.name] = "*" + get_triton_type_name(argument.dtype)
            attributes[(index,)] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = get_triton_type_name(parameter.annotation)
    return triton.compile(
        ASTSource(kernel.jit, signature, constants, attributes), target, kernel.get_options(arguments)
    )


def compile_instead_of_binding(kernel, program_count, *arguments):
    name = kernel.jit.__name__
    compiled = compile_kernel(kernel, arguments)
    if name == TILED_KERNEL:
        ampere_compiled = compile_kernel(kernel, arguments, RTX_3090)
        assert ampere_compiled.metadata.shared <= MAX_TILED_SHARED_MEMORY_BYTES
        # See `_make_one_hot_corners`.
        assert set(re.findall(r"kWidth = (\d+)", ampere_compiled.asm["ttgir"])) == {"2"}
    else:
        assert compiled.metadata.shared <= MAX_SHARED_MEMORY_BYTES, f"{name} needs too much shared memory"
    print(name)
    return lambda: None


def call_sparse_crf(scores, image):
    axis = AxisMapping.align_corners(8, 4)
    geometry = Geometry((4, 4), (axis, axis), (axis, axis), ((3, 3), (40, 40, 8, 8, 8)), (1, 4))
    crf = SparseCrf(image.device, 8, get_thresholds(5), torch.zeros(2, 8, 8).half())
    crf.launch([SparseCrfImage(geometry, scores, image, torch.empty_like(image[0, 0]), None)], 2, use_graph=False)


def call_every_op():
    image = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
    for dtype in (torch.float32, torch.float16):
        dense_crf(torch.zeros(1, 21, 8, 8, dtype=dtype, requires_grad=True), image, iterations=2).sum().backward()
    run_crf(torch.zeros(1, 21, 8, 8).half(), image, CrfParams(), 1, torch.zeros(2, 21, 21))
    dense_crf(torch.zeros(1, 256, 8, 8).half(), image, iterations=2)
    with record_events():
        capture.upload_fields(bytes(8), image.device)
        capture.allocate_filled(image, (1,), 0, torch.int32)

    scores = torch.zeros(4, 4, 8).half()
    axis = AxisMapping.align_corners(8, 4)
    resample(scores, axis, axis, torch.zeros(64, 8).half())
    resample_argmax(scores, axis, axis, torch.empty_like(image[0, 0]), torch.empty_like(image[0, 0]))

    call_sparse_crf(scores, image)
    resize_batch([image], [(3, 3)], torch.empty(1, 3, 3, 3))

    compute_attention(torch.zeros(1, 5, 3, 2, 64).half())
    add_and_normalize(*torch.zeros(2, 5, 48).half(), 1e-6)
    layer = Layer(*(Linear(torch.zeros(count, 128), torch.zeros(count)) for count in (384, 128, 128, 128)))
    encoder = Encoder(torch.zeros(3, 1, 1), torch.ones(3, 1, 1), torch.zeros(128, 3, 2, 2), [layer], [1], 1e-6)
    encoder.encode_images(image.float(), encoder.pack_positions(torch.zeros(17, 128)))
    sum_upsampled_taps(torch.zeros(1, 2, 2, 9 * 32).half(), torch.zeros(32))

    convert_primaries(image[0], [0.5] * 9)

    # `downsample` reads the first by samples, and the second, which is wider, by words.
    for x in (image, image.repeat(1, 1, 1, 3), image.half()):
        downsample(x, (3, 3))
        median3x3_downsample(x)
        adjust_hsv_in_yiq(x)


if __name__ == "__main__":
    TritonKernel.bind = compile_instead_of_binding
    dispatch.BACKENDS["cpu"] = "cuda"
    call_every_op()
