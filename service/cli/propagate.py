"""`crispseg propagate`."""

from itertools import chain
from pathlib import Path

from crispseg.service.cli.arguments.files import PropagateArguments
from crispseg.service.cli.files.inputs import find_input_images
from crispseg.service.cli.files.predictions import find_masks, read_prediction
from crispseg.service.cli.files.processing import process_images
from crispseg.service.engine.client import EngineClient
from crispseg.service.engine.tasks.base import Task
from crispseg.service.engine.tasks.propagate import create_propagate_task
from crispseg.service.settings import ResolvedSettings


def run(arguments: PropagateArguments) -> None:
    images, candidates = find_masks(find_input_images(arguments.images), arguments.scribbles, arguments.images)

    def create_task(image_path: Path, engine: EngineClient, settings: ResolvedSettings) -> Task:
        image = image_path.read_bytes()
        scribbles = read_prediction(image_path, candidates[image_path])
        return create_propagate_task(image, scribbles, arguments.options, settings, lambda _: None)

    process_images(arguments, images, create_task, chain.from_iterable(candidates.values()))
