"""Maps a result's labels to the ids, names and colors that an output shows, and selects the classes that it keeps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, Self

import numpy as np

from crispseg.kernels.host.runs import fill_runs, find_runs
from crispseg.models.data.class_list import normalize_class_name
from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.palette import make_voc_palette
from crispseg.models.inference.jobs import Colors

# What a binary or unnamed network calls its first class.
_UNNAMED_FIRST_CLASS = "class 0"
_MAX_QUOTED_NAME_LENGTH = 100


@dataclass(frozen=True)
class LabelMapping:
    """Maps a result's labels (0, 1, 2, ...) to the ids, names and colors that an output shows.

    Attributes:
        names: each label's class name. Without them, a label is named by its id.
        colors: (label_count, 3) uint8.
        values: (label_count,) integers: each label's id, as in the input mask. Without them, the id is the label.
        mode: the color type of a PNG output. "RGB" writes `colors`; the others write the ids.
        palette: (256, 3) uint8, indexed by id: the input mask's palette, which replaces `colors` in mode "P".
        selection: the labels that the output keeps, in the requested order, or None if none were requested.
    """

    names: Sequence[str] | None
    colors: np.ndarray
    values: np.ndarray | None = None
    mode: Literal["P", "gray", "RGB"] = "P"
    palette: np.ndarray | None = None
    selection: tuple[int, ...] | None = None

    @staticmethod
    @lru_cache(maxsize=16)
    def from_label_count(
        label_count: int, names: tuple[str, ...] | None = None, colors: Colors | None = None
    ) -> "LabelMapping":
        """Return the mapping in which each label is its own id. The default `colors` are PASCAL VOC's."""
        palette = make_voc_palette(label_count) if colors is None else np.array(colors, np.uint8)
        return LabelMapping(names, palette, mode="P" if label_count <= 256 else "gray")

    @property
    def label_count(self) -> int:
        return len(self.colors)

    def get_id(self, label: int) -> int:
        return label if self.values is None else int(self.values[label])

    def get_name(self, label: int) -> str:
        return self.names[label] if self.names else str(self.get_id(label))

    def select_classes(self, classes: str | Iterable[str | int] | None) -> Self:
        """Return a mapping that keeps only `classes`: names or ids, in a list or separated by commas. None keeps all.

        Raises:
            InvalidInputError: if `classes` is empty or has an unknown name. The message lists the known names.
        """
        if classes is None:
            return self
        names = self._split_names(classes) if isinstance(classes, str) else list(map(str, classes))
        if not names:
            raise InvalidInputError(f"classes is empty: {self._describe_classes()}")
        labels: list[int] = []
        for name in names:
            matches = self._find_labels(name)
            if not matches:
                raise InvalidInputError(f"unknown class {name[:_MAX_QUOTED_NAME_LENGTH]!r}: {self._describe_classes()}")
            labels += matches
        return replace(self, selection=tuple(dict.fromkeys(labels)))

    def get_selected_labels(self) -> tuple[int, ...]:
        """Return `selection`, or all labels if there is none."""
        return tuple(range(self.label_count)) if self.selection is None else self.selection

    def get_foreground_labels(self) -> tuple[int, ...]:
        """Return the labels that a cutout keeps: `selection`, or else all but the background.

        Raises:
            InvalidInputError: if there is neither a selection nor a background.
        """
        if self.selection is not None:
            return self.selection
        background_id = self.find_background_id()
        labels = tuple(label for label in range(self.label_count) if self.get_id(label) != background_id)
        if len(labels) == self.label_count:
            raise InvalidInputError(
                f"no class is the background, so set classes to those that the cutout keeps: {self._describe_classes()}"
            )
        return labels

    def make_label_flags(self, labels: Iterable[int]) -> np.ndarray:
        """Return bool (label_count,), true at `labels`."""
        flags = np.zeros(self.label_count, bool)
        flags[list(labels)] = True
        return flags

    def make_id_table(self) -> np.ndarray:
        """Return the id that a mask shows for each label, (label_count,). See `find_no_data_id` for unselected ones."""
        if self.values is None:
            ids = np.arange(self.label_count, dtype=np.uint8 if self.label_count <= 256 else np.uint16)
        else:
            ids = self.values.copy()
        if self.selection is not None:
            ids[~self.make_label_flags(self.selection)] = self.find_no_data_id() or self.find_background_id() or 0
        return ids

    def get_ids(self, labels: np.ndarray) -> np.ndarray:
        """Return the id that a mask shows for each of `labels`, which is uint8 or uint16 (H, W)."""
        if self.values is None and self.selection is None:
            return labels
        return fill_runs(find_runs(labels), self.make_id_table())

    def find_no_data_id(self) -> int | None:
        """Return the id of unselected pixels if it isn't the background's, because that is selected or absent.

        It is the highest id that isn't selected: usually 255, or 65535 for 16 bits, or white for colors.
        """
        if self.selection is None or len(self.selection) == self.label_count:
            return None
        selected_ids = {self.get_id(label) for label in self.selection}
        background_id = self.find_background_id()
        if background_id is not None and background_id not in selected_ids:
            return None
        if self.mode == "RGB":
            max_id = 0xFFFFFF
        elif self.values is None:
            max_id = 0xFF if self.label_count <= 256 else 0xFFFF
        else:
            max_id = min(0xFFFF, np.iinfo(self.values.dtype).max)
        return next((no_data_id for no_data_id in range(max_id, 0, -1) if no_data_id not in selected_ids), None)

    def find_background_id(self) -> int | None:
        """Return the id of the class that a cutout omits by default, or None if no class is the background."""
        if not self.names:
            return 0
        labels = self._find_labels("background") or self._find_labels(_UNNAMED_FIRST_CLASS)
        return self.get_id(labels[0]) if labels else None

    def _find_labels(self, name: str) -> list[int]:
        """Return the labels that have exactly the `name`, or else have it but for case and spaces, or as their id."""
        if name in self._labels_by_name:
            return self._labels_by_name[name]
        return self._labels_by_normalized_name.get(normalize_class_name(name)) or self._labels_by_id.get(name, [])

    @cached_property
    def _labels_by_name(self) -> dict[str, list[int]]:
        return _group_labels(self.names or ())

    @cached_property
    def _labels_by_normalized_name(self) -> dict[str, list[int]]:
        return _group_labels(map(normalize_class_name, self.names or ()))

    @cached_property
    def _labels_by_id(self) -> dict[str, list[int]]:
        return _group_labels(str(self.get_id(label)) for label in range(self.label_count))

    def _split_names(self, text: str) -> list[str]:
        """Split `text` at its commas, except those inside a known name such as "car, automobile"."""
        parts = [part.strip() for part in text.split(",") if part.strip()]
        max_part_count = 1 + max((name.count(",") for name in self.names or ()), default=0)
        names = []
        start = 0
        while start < len(parts):
            candidates = [",".join(parts[start : start + count]) for count in range(max_part_count, 1, -1)]
            name = next(filter(self._find_labels, candidates), parts[start])
            names.append(name)
            start += 1 + name.count(",")
        return names

    def _describe_classes(self) -> str:
        return "the classes are " + ", ".join(self.get_name(label) for label in range(self.label_count))


def _group_labels(keys: Iterable[str]) -> dict[str, list[int]]:
    """Return the labels of each distinct key, where `keys` has one for each label."""
    groups: dict[str, list[int]] = {}
    for label, key in enumerate(keys):
        groups.setdefault(key, []).append(label)
    return groups
