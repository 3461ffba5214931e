"""Reads a project's labeling configuration, which is XML, and matches its brush labels to a model's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from crispseg.models.data.class_list import format_names, normalize_class_name
from crispseg.models.errors import InvalidInputError


@dataclass(frozen=True)
class BrushControl:
    """A `<BrushLabels>` tag, with the `<Image>` that it labels.

    Attributes:
        name: the `<BrushLabels>` tag's name.
        image_name: the `<Image>` tag's name.
        data_key: the key of the image's URL in a task's data.
        class_ids_by_label: the model's classes that each label stands for. Labels that match no class are absent.
    """

    name: str
    image_name: str
    data_key: str
    class_ids_by_label: dict[str, list[int]]


def find_brush_control(label_config: str, classes: Sequence[str]) -> BrushControl:
    """Return the first `<BrushLabels>` in the XML `label_config` that has a label for one of `classes`.

    Raises:
        InvalidInputError: if there is none, or the XML is invalid.
    """
    root = _parse_xml(label_config)
    images = {image.get("name"): image for image in root.iter("Image")}
    for control in root.iter("BrushLabels"):
        image_name = control.get("toName", "")
        if image_name in images and (class_ids_by_label := _match_labels(control, classes)):
            data_key = images[image_name].get("value", "").removeprefix("$")
            return BrushControl(control.get("name", ""), image_name, data_key, class_ids_by_label)
    raise InvalidInputError(
        "the labeling configuration needs a <BrushLabels> on an <Image>, with a <Label> whose value or "
        f"predicted_values names one of the model's classes: {format_names(classes)}"
    )


def _parse_xml(text: str) -> ElementTree.Element:
    if "<!DOCTYPE" in text:  # its entities could expand to many times the text's size
        raise InvalidInputError("the labeling configuration must not have a DOCTYPE")
    try:
        return ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise InvalidInputError(f"the labeling configuration is not valid XML: {error}") from None


def _match_labels(control: ElementTree.Element, classes: Sequence[str]) -> dict[str, list[int]]:
    """Return the ids of the `classes` that each label of `control` names. A class belongs to its first label."""
    labels_by_name: dict[str, str] = {}
    for label in control.iter("Label"):
        value = label.get("value", "")
        for name in (value, *label.get("predicted_values", "").split(",")):
            # Label Studio's results name a label by its alias, if it has one.
            labels_by_name.setdefault(normalize_class_name(name), label.get("alias") or value)
    class_ids_by_label: dict[str, list[int]] = {}
    for class_id, name in enumerate(classes):
        if label_name := labels_by_name.get(normalize_class_name(name)):
            class_ids_by_label.setdefault(label_name, []).append(class_id)
    return class_ids_by_label
