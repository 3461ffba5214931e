"""`crispseg refine`."""

from itertools import chain
from pathlib import Path

from crispseg.models.inference.jobs import PredictionKind
from crispseg.service.cli.arguments.files import RefineArguments
from crispseg.service.cli.files.inputs import find_input_images
from crispseg.service.cli.files.predictions import find_masks, find_scores, read_prediction
from crispseg.service.cli.files.processing import process_images
from crispseg.service.engine.client import EngineClient
from crispseg.service.engine.tasks.base import Task
from crispseg.service.engine.tasks.refine import create_refine_task
from crispseg.service.settings import ResolvedSettings


def run(arguments: RefineArguments) -> None:
    kind, source = _get_prediction_source(arguments)
    images = find_input_images(arguments.images)
    if kind == "mask":
        images, candidates = find_masks(images, source, arguments.images)
    else:
        candidates = find_scores(images, source)

    def create_task(image_path: Path, engine: EngineClient, settings: ResolvedSettings) -> Task:
        image = image_path.read_bytes()
        prediction = read_prediction(image_path, candidates[image_path])
        return create_refine_task(image, kind, prediction, arguments.options, settings, lambda _: None)

    process_images(arguments, images, create_task, chain.from_iterable(candidates.values()))


def _get_prediction_source(arguments: RefineArguments) -> tuple[PredictionKind, Path]:
    if arguments.masks is not None:
        return "mask", arguments.masks
    if arguments.logits is not None:
        return "logits", arguments.logits
    assert arguments.probabilities is not None  # the parser requires one of the three
    return "probabilities", arguments.probabilities
