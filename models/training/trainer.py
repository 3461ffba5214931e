"""Runs the whole of a training: planning, optimization, CRF calibration, validation and saving."""

import math
import random
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from crispseg.models import serialization
from crispseg.models.data.dataset import Dataset
from crispseg.models.data.splits import TrainingSplits
from crispseg.models.errors import TrainingError
from crispseg.models.evaluation import Evaluation, evaluate_model
from crispseg.models.imaging.palette import make_voc_palette, unpack_colors
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.serialization import ModelConfig, StateDict
from crispseg.models.training.calibration import apply_best_strength, score_strengths
from crispseg.models.training.checkpoint import CheckpointFile
from crispseg.models.training.config import TrainingConfig
from crispseg.models.training.disk_space import check_output_directory
from crispseg.models.training.loop import TrainingLoop
from crispseg.models.training.plan import TrainingPlan, make_training_plan
from crispseg.models.training.preview import PREVIEW_FILE_NAME, draw_preview
from crispseg.models.training.sample_store import check_temporary_space, store_dataset

# A tenth of the training images is held out to calibrate the CRF, but a large set needs no more than these bounds.
CALIBRATION_FRACTION = 0.1
SUFFICIENT_CALIBRATION_COUNT = 64
SUFFICIENT_CALIBRATION_FRACTION = 0.01
MIN_IMAGES_TO_CALIBRATE = 5
PREVIEW_IMAGE_COUNT = 4
# A checkpoint holds the weights and AdamW's two moments, and exists twice while it is replaced.
CHECKPOINT_WEIGHT_COPIES = 6


def _split_off_calibration(splits: TrainingSplits) -> tuple[Dataset, Dataset]:
    """Return the images to train on, and those to calibrate the CRF on. A listed validation split is neither."""
    training = splits.training
    if not splits.is_validation_listed:
        return training, splits.validation
    count = 0
    if len(training) >= MIN_IMAGES_TO_CALIBRATE:
        sufficient_count = max(SUFFICIENT_CALIBRATION_COUNT, SUFFICIENT_CALIBRATION_FRACTION * len(training))
        count = math.ceil(min(CALIBRATION_FRACTION * len(training), sufficient_count))
    held_out = set(random.Random(0).sample(training.names, count))
    return training.select([name for name in training.names if name not in held_out]), training.select(sorted(held_out))


def _make_model_config(dataset: Dataset, config: TrainingConfig, plan: TrainingPlan) -> ModelConfig:
    packed_colors = dataset.class_list.colors
    return ModelConfig(
        architecture=config.architecture,
        classes=list(dataset.class_list.names),
        colors=unpack_colors(np.array(packed_colors)).tolist() if packed_colors else None,
        lora_rank=plan.lora_rank,
        input_side=plan.scale.input_side,
        pixel_scale=plan.scale.pixel_scale,
    )


def _describe_plan(plan: TrainingPlan) -> str:
    scale = plan.scale
    if scale.pixel_scale is None:
        resolution = f"whole images at a long side of {scale.input_side}"
    else:
        resolution = f"windows of the images at {scale.pixel_scale:.2f} times their size"
    backbone = f"LoRA of rank {plan.lora_rank}" if plan.lora_rank else "a frozen backbone"
    crf_loss = " and the dense CRF loss" if plan.crf_loss_weight else ""
    return f"{plan.step_count} steps with {backbone}{crf_loss}; the network sees {resolution}"


def _fit_weights(
    dataset: Dataset, config: TrainingConfig, output_directory: Path, device: torch.device
) -> tuple[ModelConfig, StateDict, CheckpointFile]:
    plan = make_training_plan(dataset, config, device)
    check_temporary_space(plan.measured_sizes, len(dataset), plan.scale)
    model_config = _make_model_config(dataset, config, plan)
    torch.manual_seed(config.seed)
    model = serialization.build_model(model_config)
    weight_byte_count = sum(tensor.nbytes for tensor in model.trained_modules.state_dict().values())
    check_output_directory(output_directory, CHECKPOINT_WEIGHT_COPIES * weight_byte_count)
    tqdm.write(_describe_plan(plan))

    store = store_dataset(dataset, plan.scale)
    if not store.class_pixel_counts.any():
        raise TrainingError("every pixel of the training masks is ignored, so there is nothing to train on")
    identity = config.model_dump() | {
        "classes": model_config.classes,
        "images or masks": store.checksum,
        "lora_rank": plan.lora_rank,
        "step count": plan.step_count,
    }
    checkpoint = CheckpointFile(output_directory, identity)
    try:
        TrainingLoop(model, store, config, plan, checkpoint, device).run()
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            f"{device} ran out of memory: remove {checkpoint.path} if it exists, "
            "and train with a smaller --batch-size or --crop"
        ) from error
    return model_config, serialization.export_state(model), checkpoint


def _format_fingerprints(dataset: Dataset) -> bytes:
    fingerprints = sorted(map(dataset.compute_image_fingerprint, dataset.names))
    return "".join(f"{fingerprint}\n" for fingerprint in fingerprints).encode()


def train_model(
    splits: TrainingSplits, config: TrainingConfig, output_directory: Path, device: torch.device
) -> Evaluation:
    """Train a model on `splits`, save it as `output_directory`, and return its scores on the validation images.

    The run resumes from the checkpoint beside `output_directory` if there is one, and removes it at the end.

    Raises:
        TrainingError: if a file can't be written, the checkpoint is from another run, the GPU runs out of memory,
            or training diverges.
    """
    training, calibration = _split_off_calibration(splits)
    tqdm.write(
        f"{len(training)} images to train on, {len(calibration)} to calibrate the CRF on, "
        f"{len(splits.validation)} to validate on; {len(training.class_list.names)} classes; device {device}"
    )
    model_config, state, checkpoint = _fit_weights(training, config, output_directory, device)

    def create_segmenter(candidate: ModelConfig) -> Segmenter:
        network, crf, _ = serialization.restore_model(candidate, state)
        return Segmenter(output_directory.name, candidate.classes, network, crf, device, colors=candidate.colors)

    if len(calibration):
        samples = tqdm(calibration, "calibrating", unit="image", leave=False, disable=None)
        model_config = apply_best_strength(model_config, score_strengths(create_segmenter(model_config), samples))
    segmenter = create_segmenter(model_config)
    evaluation = evaluate_model(segmenter, tqdm(splits.validation, "validating", unit="image", disable=None))
    scores = {"network alone": evaluation.network.mean, "with CRF": evaluation.with_crf.mean}
    validation = {name: round(score, 2) for name, score in scores.items() if math.isfinite(score)}
    model_config = model_config.model_copy(update={"validation": validation})

    shown = splits.validation if len(splits.validation) else training
    shown = shown.select(shown.names[:: math.ceil(len(shown) / PREVIEW_IMAGE_COUNT)])
    colors = np.array(model_config.colors or make_voc_palette(len(model_config.classes)), np.uint8)
    extra_files = {
        serialization.FINGERPRINTS_FILE_NAME: _format_fingerprints(training),
        PREVIEW_FILE_NAME: draw_preview(segmenter, shown, colors),
    }
    try:
        serialization.write_model(output_directory, model_config, state, extra_files)
    except OSError as error:
        raise TrainingError(
            f"can't save {output_directory} ({error.strerror}): correct that, and run the same command to finish"
        ) from error
    checkpoint.path.unlink()
    return evaluation
