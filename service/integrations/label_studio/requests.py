"""Parses the JSON that Label Studio sends to an ML back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from crispseg.models.errors import InputTooLargeError, InvalidInputError
from crispseg.service.errors import format_validation_errors
from crispseg.service.integrations.label_studio.label_config import BrushControl, find_brush_control

# Label Studio sends all selected tasks, with their annotations, in one request, and waits only 100 s for it.
MAX_TASK_COUNT = 8
MAX_JSON_BYTES = 8_000_000  # parsing takes up to 30 times this


class BatchTooLargeError(InputTooLargeError):
    """The request exceeds `MAX_TASK_COUNT` or `MAX_JSON_BYTES`."""


class TaskImage(NamedTuple):
    """A task's id and its image's URL. Either is None if the task lacks it."""

    task_id: int | None
    url: str | None


class _SetupRequest(BaseModel):
    """Label Studio also sends its address and a token. Both are ignored, since only the settings are trusted."""

    label_config: str = Field(alias="schema")


class _Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class _PredictionRequest(BaseModel):
    tasks: list[_Task] = Field(min_length=1, fail_fast=True)
    label_config: str


def check_setup_request(classes: Sequence[str], text: bytes) -> None:
    """Raise an `InputError` unless the JSON `text` has a labeling configuration for one of `classes`."""
    find_brush_control(_parse_json(_SetupRequest, text).label_config, classes)


def parse_prediction_request(classes: Sequence[str], text: bytes) -> tuple[BrushControl, list[TaskImage]]:
    """Return the control for `classes` in the labeling configuration of the JSON `text`, and each task's image.

    Raises:
        BatchTooLargeError: if the tasks must be sent in several requests.
        InvalidInputError: if the JSON or the labeling configuration is invalid.
    """
    request = _parse_json(_PredictionRequest, text)
    control = find_brush_control(request.label_config, classes)
    if len(request.tasks) > MAX_TASK_COUNT:
        raise BatchTooLargeError(f"the request has more than {MAX_TASK_COUNT} tasks: they must be sent separately")
    images = []
    for task in request.tasks:
        value = task.data.get(control.data_key)
        images.append(TaskImage(task.id, value if isinstance(value, str) else None))
    return control, images


def _parse_json[Model: BaseModel](model: type[Model], text: bytes) -> Model:
    if len(text) > MAX_JSON_BYTES:
        raise BatchTooLargeError(f"the JSON has more than {MAX_JSON_BYTES:,} bytes: tasks must be sent separately")
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise InvalidInputError(format_validation_errors(error.errors())) from None
