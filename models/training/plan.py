"""Fills in the training settings that depend on the data set and the device."""

import math
import statistics
from dataclasses import dataclass

import numpy as np
import torch

from crispseg.models.data.dataset import IGNORE_INDEX, Dataset
from crispseg.models.errors import TrainingError
from crispseg.models.inference.jobs import NOMINAL_SIDE, Size
from crispseg.models.networks.fcn import get_architecture
from crispseg.models.training.config import TrainingConfig
from crispseg.models.training.scale import WorkingScale, choose_working_scale, measure_min_thickness

DEFAULT_EPOCHS = 20
# With 16 CamVid frames, 20 epochs are only 40 steps, and leave three classes unlearned.
MIN_DEFAULT_STEP_COUNTS = {"cpu": 400, "cuda": 1000}
DEFAULT_LORA_RANKS = {"cpu": 0, "cuda": 16}
# The working scale is chosen from this many images, evenly spaced in the data set.
MEASURED_IMAGE_COUNT = 100
# Labels are sparse if they cover less than this fraction of an average image. Scribbles cover a few percent.
SPARSE_LABELED_FRACTION = 0.1
SPARSE_CRF_LOSS_WEIGHT = 1.0


@dataclass(frozen=True)
class TrainingPlan:
    """The values that follow from a `TrainingConfig` for one data set and one device."""

    scale: WorkingScale
    lora_rank: int
    crop_side: int  # in network pixels
    crops_per_epoch: int
    network_step_count: int  # steps without the CRF
    crf_step_count: int  # further steps through the CRF
    crf_loss_weight: float
    measured_sizes: tuple[Size, ...]  # of some of the images

    @property
    def step_count(self) -> int:
        return self.network_step_count + self.crf_step_count


def _choose_lora_rank(config: TrainingConfig, device: torch.device) -> int:
    if get_architecture(config.architecture).supports_lora:
        return DEFAULT_LORA_RANKS[device.type] if config.lora_rank is None else config.lora_rank
    if config.lora_rank:
        raise TrainingError(f"{config.architecture} doesn't support LoRA: leave out --lora-rank")
    return 0


def make_training_plan(dataset: Dataset, config: TrainingConfig, device: torch.device) -> TrainingPlan:
    """Measure some of the masks in `dataset`, and return the plan for training on it.

    Raises:
        TrainingError: if `config` asks for LoRA on a backbone that doesn't support it.
    """
    lora_rank = _choose_lora_rank(config, device)
    sizes: list[Size] = []
    labeled_fractions: list[float] = []

    def record_target(target: np.ndarray) -> np.ndarray:
        sizes.append(target.shape)
        labeled_fractions.append(np.count_nonzero(target != IGNORE_INDEX) / target.size)
        return target

    measured = dataset.select(dataset.names[:: math.ceil(len(dataset) / MEASURED_IMAGE_COUNT)])
    targets = (record_target(sample.target) for sample in measured)
    min_thickness = measure_min_thickness(targets, len(dataset.class_list.names))
    scale = choose_working_scale(sizes, min_thickness, config.network_side)

    # An image that is larger than the network's input takes several crops in each epoch.
    crops_per_image = statistics.mean((max(size) * scale.get_zoom(size) / scale.input_side) ** 2 for size in sizes)
    crops_per_epoch = round(len(dataset) * crops_per_image)
    steps_per_epoch = crops_per_epoch / config.batch_size
    network_step_count = math.ceil((config.epochs or DEFAULT_EPOCHS) * steps_per_epoch)
    if config.epochs is None:
        network_step_count = max(network_step_count, MIN_DEFAULT_STEP_COUNTS[device.type])
    default_crf_loss_weight = SPARSE_CRF_LOSS_WEIGHT if np.mean(labeled_fractions) < SPARSE_LABELED_FRACTION else 0
    return TrainingPlan(
        scale=scale,
        lora_rank=lora_rank,
        crop_side=get_architecture(config.architecture).round_to_stride(config.crop * scale.input_side / NOMINAL_SIDE),
        crops_per_epoch=crops_per_epoch,
        network_step_count=network_step_count,
        crf_step_count=math.ceil(config.crf_epochs * steps_per_epoch),
        crf_loss_weight=default_crf_loss_weight if config.crf_loss is None else config.crf_loss,
        measured_sizes=tuple(sizes),
    )
