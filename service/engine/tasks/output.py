"""Derives what a request's `format` and `classes` need from its job and from its image file."""

import math
from typing import NamedTuple

from crispseg.models.errors import InputTooLargeError
from crispseg.models.imaging.georeference import Georeference
from crispseg.models.imaging.readers.tiff_georeference import read_georeference
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.service.codecs.images import get_image_limits, read_stored_size
from crispseg.service.options import Options
from crispseg.service.settings import Settings


class OutputPlan(NamedTuple):
    """The `label_mapping` and `georeference` of a task, and the `probability_labels` of its job."""

    label_mapping: LabelMapping
    georeference: Georeference | None
    probability_labels: tuple[int, ...]


def plan_output(image: bytes, label_mapping: LabelMapping, options: Options, settings: Settings) -> OutputPlan:
    """Return the plan for the image file `image`, whose pixels aren't decoded, and the classes in `label_mapping`.

    Raises:
        InputError: If a class is unknown, or the format can't hold the output, or it exceeds a limit in `settings`.
    """
    output_format = options.output_format
    label_mapping = label_mapping.select_classes(options.classes)
    output_format.check_ids(label_mapping)
    probability_labels = label_mapping.get_selected_labels() if output_format.needs_probabilities else ()
    if probability_labels:
        pixel_count = math.prod(read_stored_size(image, get_image_limits(settings)))
        if pixel_count * len(probability_labels) > settings.max_probabilities:
            raise InputTooLargeError(
                f"{pixel_count:,} pixels × {len(probability_labels)} classes exceeds the limit of "
                f"{settings.max_probabilities:,} probabilities: set classes to fewer, or send a smaller image"
            )
    georeference = read_georeference(image) if output_format.needs_georeference else None
    return OutputPlan(label_mapping, georeference, probability_labels)
