"""The interface of an opened image file."""

from abc import ABC, abstractmethod

from PIL import Image

from crispseg.models.errors import MalformedInputError
from crispseg.models.imaging.orientation import TRANSPOSED_ORIENTATIONS
from crispseg.models.imaging.raster import Raster


class ImageReader(ABC):
    """An image file whose header has been parsed. `height` and `width` may differ from the upright image's."""

    def __init__(self, format_name: str, height: int, width: int) -> None:
        self.format = format_name
        self.height = height
        self.width = width
        # The pixel count of an 8-bit RGB image that takes as much memory to decode.
        self.pixel_cost = height * width
        self.may_have_alpha = True  # False if the header rules it out

    @abstractmethod
    def decode(self) -> Image.Image | Raster:
        """Return the image, with neither its orientation nor its color profile applied. Call it once."""

    @abstractmethod
    def is_lossy(self) -> bool:
        """Return whether the file's compression changes sample values."""

    @abstractmethod
    def read_orientation(self) -> int:
        """Return the EXIF orientation that makes an image of `height`×`width` upright."""

    def read_upright_size(self) -> tuple[int, int]:
        """Return the (height, width) of the upright, full-size image."""
        if self.read_orientation() in TRANSPOSED_ORIENTATIONS:
            return self.width, self.height
        return self.height, self.width

    def reduce_resolution(self, min_long_side: float) -> bool:
        """Let `decode` reduce the image to a long side of `min_long_side` or more. Return whether it may do so."""
        return False


def make_header_error(format_name: str, name: str) -> MalformedInputError:
    """Return the error for a file that has the signature of `format_name`, but no readable header."""
    return MalformedInputError(f"the {name} starts like a {format_name} file, but its header is truncated or damaged")
