"""Runs the server's tasks on files, through an in-process engine."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from crispseg.models.cpu_count import limit_compute_threads
from crispseg.models.errors import CrispsegError, get_first_line
from crispseg.service.cli.arguments.files import PropagateArguments, RefineArguments, SegmentArguments
from crispseg.service.cli.files.inputs import InputImages
from crispseg.service.cli.files.outputs import DiskError, check_output_paths, get_output_paths, write_output
from crispseg.service.cli.files.paths import quote_path
from crispseg.service.engine.client import EngineClient, InProcessEngineClient
from crispseg.service.engine.runner import create_file_runner
from crispseg.service.engine.tasks.base import Task, check_options
from crispseg.service.engine.tasks.segment import get_label_mapping
from crispseg.service.errors import UsageError
from crispseg.service.settings import ResolvedSettings
from crispseg.service.settings_resolution import resolve_settings

CreateTask = Callable[[Path, EngineClient, ResolvedSettings], Task]


class IncompleteRunError(CrispsegError):
    """Some inputs were skipped. Each has been reported, and the others have their outputs."""


def process_images(
    arguments: SegmentArguments | RefineArguments | PropagateArguments,
    images: InputImages,
    create_task: CreateTask,
    prediction_paths: Iterable[Path] = (),
) -> None:
    """Write an output for each of `images`. An image that fails is reported in one line, and skipped.

    Args:
        create_task: reads and decodes the inputs for an image's path. It is called from several threads.
        prediction_paths: further inputs, which are never overwritten.

    Raises:
        UsageError: if there is no image, or an output's path can't be used. The model isn't loaded before these checks.
        InvalidInputError: if the model lacks a selected class, or a cutout needs a selection.
        DiskError: as soon as the disk is full.
        IncompleteRunError: at the end, if an image or a directory was skipped.
    """
    if not images.relative_paths:
        raise UsageError("the inputs contain no images, only masks or outputs of earlier runs")
    check_options(arguments.options, arguments.settings)
    output_format = arguments.options.output_format
    output_paths = get_output_paths(images.relative_paths, arguments.out, output_format.suffix)
    check_output_paths(output_paths, prediction_paths, arguments.overwrite)

    limit_compute_threads()
    settings = resolve_settings(arguments.settings)
    engine = InProcessEngineClient(create_file_runner(settings, load_network=isinstance(arguments, SegmentArguments)))
    if isinstance(arguments, SegmentArguments):  # every image would fail with the same error
        output_format.check_ids(get_label_mapping(engine.get_model_info()).select_classes(arguments.options.classes))

    def process_image(image_path: Path) -> None:
        task = create_task(image_path, engine, settings)
        content = task.encode(task.run(engine), output_format.name)
        write_output(output_paths[image_path], content, output_format)

    # Enough threads to decode one batch while another runs. With at most `max_queue`, the engine refuses no job.
    thread_count = min(2 * settings.max_batch, settings.max_queue)
    failure_count = _run_in_threads(process_image, list(output_paths), thread_count)
    if failure_count:
        raise IncompleteRunError(f"{failure_count} of {len(output_paths)} images failed")
    if images.unreadable_directory_count:
        raise IncompleteRunError(f"{images.unreadable_directory_count} of the directories couldn't be read")


def _run_in_threads(process_image: Callable[[Path], None], image_paths: list[Path], thread_count: int) -> int:
    """Call `process_image` for each path, print a line for each call that fails, and return their number."""

    def try_image(image_path: Path) -> bool:
        try:
            process_image(image_path)
        except DiskError:
            raise
        except Exception as error:  # whatever one file causes, such as a MemoryError, must not stop the others
            tqdm.write(f"{quote_path(image_path)}: {_describe_error(error, image_path)}", sys.stderr)
            return False
        return True

    thread_pool = ThreadPoolExecutor(thread_count)
    try:
        # With disable=None, the progress bar appears only on a terminal.
        successes = tqdm(thread_pool.map(try_image, image_paths), total=len(image_paths), unit="image", disable=None)
        return len(image_paths) - sum(successes)
    finally:
        thread_pool.shutdown(cancel_futures=True)


def _describe_error(error: Exception, image_path: Path) -> str:
    if not isinstance(error, OSError) or error.filename is None:
        return get_first_line(error)
    if Path(error.filename) == image_path:
        return f"can't read it: {error.strerror}"
    return f"can't read {quote_path(error.filename)}: {error.strerror}"
