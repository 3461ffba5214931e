"""Compares both guides of `/v1/refine` with pydensecrf and SAM, on warped and on true masks.

A time is the median from the pixels and the mask in host memory to the result there. It leaves out SAM's prompts.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from common import print_environment
from crf import run_pydensecrf
from prompts import create_test_set_parser, describe_score, fill_unlabeled, open_test_set, warp_mask

from crispseg.kernels.crf import DEFAULT_PARAMS
from crispseg.kernels.crf.params import DEFAULT_UINT8_SIGMA_COLOR
from crispseg.models.device import choose_device
from crispseg.models.evaluation import ConfusionMatrix, compute_boundary_band
from crispseg.models.inference.jobs import MASK_CONFIDENCE, NOMINAL_SIDE, Guide, Prediction, RefineJob
from crispseg.models.inference.refiner import Refiner

METHODS = ("given", "color", "features", "pydensecrf", "sam")
# Takes the pixels and the mask, and returns the call to time, which gives the refined mask.
Method = Callable[[np.ndarray, np.ndarray], Callable[[], np.ndarray]]


def number_labels(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the class id of each label, and the mask of labels."""
    class_ids, labels = np.unique(mask, return_inverse=True)
    return class_ids, labels.astype(np.uint8)


def prepare_crispseg(refiner: Refiner, guide: Guide, pixels: np.ndarray, mask: np.ndarray) -> Callable[[], np.ndarray]:
    class_ids, labels = number_labels(mask)
    job = RefineJob(pixels, mask.shape, prediction=Prediction("mask", labels, len(class_ids)), guide=guide)
    return lambda: class_ids.take(refiner.launch([job]).wait()[0].labels)


def prepare_pydensecrf(pixels: np.ndarray, mask: np.ndarray) -> Callable[[], np.ndarray]:
    """Use the parameters of the color guide, and pydensecrf's own unary for masks."""
    from pydensecrf.utils import unary_from_labels

    class_ids, labels = number_labels(mask)
    label_count = max(2, len(class_ids))
    energy = unary_from_labels(labels, label_count, MASK_CONFIDENCE, zero_unsure=False)
    logits = -torch.from_numpy(energy).view(1, label_count, *mask.shape)
    params = DEFAULT_PARAMS.scale_sigma_xy(max(mask.shape) / NOMINAL_SIDE)
    params = replace(params, bilateral_sigma_color=DEFAULT_UINT8_SIGMA_COLOR)
    guide = torch.tensor(pixels).permute(2, 0, 1)[None]
    return lambda: class_ids.take(run_pydensecrf(logits, guide, params)[0].numpy().argmax(0))


def create_method(name: str, device: torch.device, sam_name: str, background: int | None) -> Method:
    if name == "given":
        return lambda pixels, mask: lambda: mask
    if name == "pydensecrf":
        return prepare_pydensecrf
    if name == "sam":
        from sam_peer import SamRefiner, find_regions

        sam = SamRefiner(sam_name, device)
        return lambda pixels, mask: partial(sam.refine_mask, pixels, mask, find_regions(mask, background), background)
    return partial(prepare_crispseg, Refiner(device), name)


def main() -> None:
    parser = create_test_set_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--masks", nargs="+", choices=("warped", "true"), default=("warped", "true"))
    parser.add_argument("--sam", default="facebook/sam-vit-base", help="SAM's name on the hub, or its directory")
    arguments = parser.parse_args()
    print_environment(arguments.device)
    device = choose_device(arguments.device)
    dataset, background = open_test_set(arguments.data, arguments.images)
    methods = {name: create_method(name, device, arguments.sam, background) for name in arguments.methods}

    generator = np.random.default_rng(0)
    matrices = defaultdict(lambda: ConfusionMatrix(len(dataset.class_list.names), torch.device("cpu")))
    seconds = defaultdict(list)
    for sample in dataset:
        target = torch.from_numpy(sample.target)
        band = compute_boundary_band(target)
        true_mask = fill_unlabeled(sample.target)
        masks = {"warped": warp_mask(true_mask, generator), "true": true_mask}
        for quality in arguments.masks:
            for name, prepare_call in methods.items():
                call = prepare_call(sample.pixels, masks[quality])
                start_time = time.perf_counter()
                labels = call()
                seconds[name, quality].append(time.perf_counter() - start_time)
                matrices[name, quality].add_image(target, band, labels)

    for (name, quality), matrix in matrices.items():
        milliseconds = 1e3 * statistics.median(seconds[name, quality])
        print(f"{quality} masks, {name}: {describe_score(matrix, dataset)}, {milliseconds:.1f} ms")


if __name__ == "__main__":
    main()
