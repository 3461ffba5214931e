"""`crispseg eval`: measures a model's IoU on a data set, with and without the CRF."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
from PIL import Image
from pydantic_core import to_jsonable_python
from tqdm import tqdm

from crispseg.models.data.class_list import ClassList, match_class_names
from crispseg.models.data.dataset import IGNORE_INDEX, Dataset, Sample, open_dataset
from crispseg.models.data.layouts import open_layout
from crispseg.models.data.layouts.base import Layout, normalize_split_name
from crispseg.models.data.splits import find_class_list
from crispseg.models.errors import DatasetError
from crispseg.models.evaluation import Evaluation, evaluate_model
from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.loading import load_model, load_training_fingerprints
from crispseg.service.cli.arguments.evaluate import EvaluateArguments
from crispseg.service.cli.score_table import format_score_table

# Below this mean IoU on the object classes, unnamed ids aren't VOC's. A VOC model scores over 70 on VOC's own.
MIN_PLAUSIBLE_VOC_IOU = 10


def run(arguments: EvaluateArguments) -> None:
    layout = open_layout(arguments.data)
    named_classes = find_class_list(layout, arguments.classes)
    is_model_chosen = "model" in arguments.settings.model_fields_set
    if named_classes is None and layout.default_class_list is None and not is_model_chosen:
        raise DatasetError(
            f"{arguments.data} doesn't name its classes, and no --model is given, so they can't be known to be the "
            "default model's: give --model, or name them with --classes"
        )
    names = _list_split(layout, arguments.split)

    model = load_model(
        arguments.settings.get_single_model(), arguments.settings.device, max_windows=arguments.settings.max_windows
    )
    class_list = named_classes or ClassList(tuple(model.classes))
    if not arguments.classes and layout.uses_subset_of(model.classes):
        class_list = ClassList(tuple(model.classes))
    if not arguments.ignore and not layout.ignored_ids:  # fail before every mask is decoded
        match_class_names(layout.bind_classes(class_list)[1].names, model.classes)
    full_dataset = open_dataset(layout, class_list, names, arguments.ignore, len(model.classes))
    model_ids = match_class_names(full_dataset.class_list.names, model.classes)
    dataset = full_dataset if arguments.include_training else _exclude_training_images(full_dataset, arguments)

    samples = _prepare_samples(dataset, model_ids, arguments.enlarge)
    progress = tqdm(samples, "evaluating", len(dataset), unit="image", mininterval=1, disable=None)
    evaluation = evaluate_model(model, progress, arguments.network_side)
    if named_classes is None:
        _check_unnamed_classes(evaluation, model.classes)
    if arguments.json_output:
        _print_json(evaluation, model.classes, len(dataset), len(full_dataset) - len(dataset))
    else:
        print(format_score_table(model.classes, evaluation, len(dataset)))


def _list_split(layout: Layout, split: str | None) -> list[str]:
    """Return the names in `split`. By default, those in "val", or all of them if there is no such split."""
    names = layout.read_split(split) if split else layout.read_split("val") or sorted(layout.names)
    if not names:
        raise DatasetError(f"{layout.root} has no images for the split {split or 'val'!r}")
    return names


def _exclude_training_images(dataset: Dataset, arguments: EvaluateArguments) -> Dataset:
    """Return `dataset` without the images that the model was trained on, and print how many those are."""
    if fingerprints := load_training_fingerprints(arguments.settings.get_single_model()):
        names = [name for name in dataset.names if dataset.compute_image_fingerprint(name) not in fingerprints]
        reason = "that the model was trained on"
    else:
        is_training_split = normalize_split_name(arguments.split or "") == "train"
        listed_names = set() if is_training_split else set(dataset.layout.read_split("train") or ())
        names = [name for name in dataset.names if name not in listed_names]
        reason = "that are in the train split (the model has no record of its training images)"
        if not listed_names and not arguments.split and not dataset.layout.read_split("val"):
            print("scoring every image: neither the model nor the data records what was trained on", file=sys.stderr)
    if not names:
        raise DatasetError(
            f"all {len(dataset)} images are ones {reason}: evaluate on other data, or give --include-training"
        )
    if len(names) < len(dataset):
        print(
            f"left out {len(dataset) - len(names)} of {len(dataset)} images {reason}; --include-training keeps them",
            file=sys.stderr,
        )
    return dataset.select(names)


def _prepare_samples(dataset: Dataset, model_ids: Sequence[int], scale: int) -> Iterator[Sample]:
    """Yield the samples of `dataset`, enlarged `scale` times, with the data's id `i` replaced by `model_ids[i]`."""
    id_table = np.array([*model_ids, IGNORE_INDEX], np.int16)  # IGNORE_INDEX is -1, so it selects the last element
    for pixels, target in dataset:
        target = id_table[target]
        if scale > 1:
            target = target.repeat(scale, 0).repeat(scale, 1)
            pixels = np.asarray(Image.fromarray(pixels).resize(target.shape[::-1], Image.Resampling.BICUBIC))
        yield Sample(pixels, target)


def _check_unnamed_classes(evaluation: Evaluation, model_classes: Sequence[str]) -> None:
    """Raise `DatasetError` if a VOC model's scores show that the masks' unnamed ids are some other classes.

    Many data sets use VOC's layout, and a VOC model is the default, so neither shows that the classes are VOC's.
    """
    object_scores = [score for score in evaluation.network.per_class[1:] if not math.isnan(score)]
    if tuple(model_classes) == VOC_CLASSES and object_scores and np.mean(object_scores) < MIN_PLAUSIBLE_VOC_IOU:
        raise DatasetError(
            "the data doesn't name its classes, and its masks disagree with the model almost everywhere, so their ids "
            "can't be PASCAL VOC's classes, which the model predicts: choose another --model, or name them with "
            "--classes"
        )


def _print_json(evaluation: Evaluation, class_names: Sequence[str], image_count: int, excluded_count: int) -> None:
    report = {
        "classes": class_names,
        **asdict(evaluation),
        "image_count": image_count,
        "excluded_image_count": excluded_count,
    }
    print(json.dumps(to_jsonable_python(report, inf_nan_mode="null")))
