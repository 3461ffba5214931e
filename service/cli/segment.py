"""`crispseg segment`."""

from pathlib import Path

from crispseg.service.cli.arguments.files import SegmentArguments
from crispseg.service.cli.files.inputs import find_input_images
from crispseg.service.cli.files.processing import process_images
from crispseg.service.engine.client import EngineClient
from crispseg.service.engine.tasks.base import Task
from crispseg.service.engine.tasks.segment import create_segment_task
from crispseg.service.settings import ResolvedSettings


def run(arguments: SegmentArguments) -> None:
    def create_task(image_path: Path, engine: EngineClient, settings: ResolvedSettings) -> Task:
        model_info = engine.get_model_info()
        return create_segment_task(image_path.read_bytes(), arguments.options, model_info, settings, lambda _: None)

    process_images(arguments, find_input_images(arguments.images), create_task)
