"""Times the gradients of `dense_crf`, and compares that of the guide with the exact Gaussian's."""

from functools import partial

import torch
from common import create_parser, load_guides, make_smooth_logits, measure_milliseconds, print_environment
from torch import Tensor

from crispseg.kernels.crf import CrfParams, dense_crf, reference
from crispseg.kernels.lattice.reference import gaussian_filter
from crispseg.models.losses import DenseCrfLoss

LABEL_COUNT = 21
CROP_SIDE = 32
PARAMS = CrfParams(bilateral_sigma_color=8)
FIELD_VALUES = (4.0, 40.0, 8.0, 1.0, 3.0)  # the same parameters, in the order of the fields


def run_forward_and_backward(logits: Tensor, guide: Tensor, params: CrfParams, needs_guide_gradient: bool) -> None:
    guide = guide.detach().requires_grad_(needs_guide_gradient)
    dense_crf(logits.detach().requires_grad_(), guide, params).backward(logits)


def run_loss(logits: Tensor, guide: Tensor) -> None:
    DenseCrfLoss(sigma_color=8)(logits.detach().requires_grad_(), guide).backward()


def benchmark_gradients(logits: Tensor, guide: Tensor) -> None:
    device = logits.device
    tensor_params = CrfParams(*(torch.tensor(value, device=device, requires_grad=True) for value in FIELD_VALUES))
    calls = {
        "logits": partial(run_forward_and_backward, logits, guide, PARAMS, False),
        "logits and guide": partial(run_forward_and_backward, logits, guide, PARAMS, True),
        "everything": partial(run_forward_and_backward, logits, guide, tensor_params, True),
    }
    forward_ms = measure_milliseconds([partial(dense_crf, logits, guide, PARAMS)], device)
    ratios = [f"{name} {measure_milliseconds([call], device) / forward_ms:.2f}×" for name, call in calls.items()]
    loss_ms = measure_milliseconds([partial(run_loss, logits, guide)], device)
    print(
        f"{tuple(logits.shape)} {logits.dtype}: forward {forward_ms:.2f} ms; with gradients to {', '.join(ratios)}; "
        f"DenseCrfLoss with its gradient {loss_ms:.2f} ms",
        flush=True,
    )


def measure_cosine(guide: Tensor, device: torch.device) -> float:
    """Return the cosine between the gradient of a small CPU `guide` and its gradient under the exact Gaussian."""
    guide = guide.float().requires_grad_()
    logits = make_smooth_logits(guide, LABEL_COUNT)
    target = make_smooth_logits(guide, LABEL_COUNT).argmax(1)
    actual = dense_crf(logits.to(device), guide.to(device), PARAMS).cpu()
    expected = reference.dense_crf(logits, guide, PARAMS, 5, apply_filter=gaussian_filter)
    losses = [torch.nn.functional.cross_entropy(output, target) for output in (actual, expected)]
    gradients = [torch.autograd.grad(loss, guide)[0].flatten() for loss in losses]
    return float(torch.cosine_similarity(*gradients, dim=0, eps=0))


def report_cosines(name: str, guides: Tensor, device: torch.device) -> None:
    cosines = torch.tensor([measure_cosine(guide, device) for guide in guides.split(1)])
    print(f"cosine on {name}: median {cosines.median():.3f}, range {cosines.min():.3f}-{cosines.max():.3f}")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    print_environment(arguments.device)
    is_gpu = arguments.device.type == "cuda"
    for batch_size in (1, 8) if is_gpu else (1,):
        guide = load_guides(arguments.voc, batch_size).to(arguments.device, torch.float32)
        logits = make_smooth_logits(guide, LABEL_COUNT)
        for dtype in (torch.float32, torch.float16) if is_gpu else (torch.float32,):
            benchmark_gradients(logits.to(dtype), guide)
    torch.manual_seed(0)
    crops = load_guides(arguments.voc, 16)[..., 170 : 170 + CROP_SIDE, 230 : 230 + CROP_SIDE]
    report_cosines("crops of photos", crops, arguments.device)
    for width in (2, 4, 8):
        noise = width * PARAMS.bilateral_sigma_color * torch.rand(crops[:4].shape)
        report_cosines(f"noise {width} σ wide", noise, arguments.device)


if __name__ == "__main__":
    main()
