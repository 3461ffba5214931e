"""Decides the scale at which the network sees an image: in one pass, or in windows."""

from typing import NamedTuple

from crispseg.models.inference.geometry import Grids, compute_grids
from crispseg.models.inference.jobs import NOMINAL_SIDE, NetworkSide, Size
from crispseg.models.inference.uncertainty import list_finer_sides
from crispseg.models.inference.windows import WindowLayout, plan_windows
from crispseg.models.networks.base import Network

# A requested `network_side` is limited to this multiple of the image's long side. Enlarging adds no detail.
MAX_REQUESTED_ENLARGEMENT = 4


class ScaleRequest(NamedTuple):
    """Everything that a plan depends on besides the network. Image sizes repeat, so plans are cached by it."""

    size: Size
    decoded_size: Size
    denoise: bool
    network_side: NetworkSide
    crf_side: int
    max_windows: int
    pixel_scale: float | None

    @property
    def image_side(self) -> int:
        """The long side of the image after its median filter, without any reduction by its decoder."""
        return (max(self.size) + 1) // 2 if self.denoise else max(self.size)


class Scale(NamedTuple):
    """One way to run the network on an image."""

    network_side: int  # the long side that the network sees the image at
    input_shape: Size  # of the network
    layout: WindowLayout | None  # None for one pass
    grids: Grids
    sigma_scale: float  # the factor on the model's σ_xy, which apply to the extent that the network sees in one pass


class ScalePlan(NamedTuple):
    """The scale of a job's first run, and those that a `ScaleSearch` may then try, coarsest first."""

    first: Scale
    finer_scales: tuple[Scale, ...]


def plan_scales(network: Network, request: ScaleRequest) -> ScalePlan:
    """Return the scales for `request`."""
    finer_scales = []
    if request.network_side == "auto" and request.pixel_scale is None:
        for side in list_finer_sides(network.input_side, request.image_side):
            scale = _make_scale(network, request, side)
            if scale.layout is not None and scale.layout.window_count <= request.max_windows:
                finer_scales.append(scale)
    return ScalePlan(_make_scale(network, request, _choose_side(network, request)), tuple(finer_scales))


def _choose_side(network: Network, request: ScaleRequest) -> int:
    if request.network_side == "auto":
        return max(network.input_side, round((request.pixel_scale or 0) * max(request.size)))
    if request.network_side == "full":
        return max(network.input_side, request.image_side)
    return min(request.network_side, max(network.input_side, MAX_REQUESTED_ENLARGEMENT * max(request.size)))


def _make_scale(network: Network, request: ScaleRequest, side: int) -> Scale:
    """Return the scale of `side`, or that of the network's `input_side` if `side` would make no difference."""
    input_shape = network.get_input_shape(request.size)
    if side > network.input_side:
        layout = plan_windows(request.size, side, input_shape)
        if layout.window_count > 1:
            grids = compute_grids(request.size, request.decoded_size, request.denoise, max(request.crf_side, side))
            sigma_scale = max(grids.crf_size) / NOMINAL_SIDE * (network.input_side / side)
            return Scale(side, input_shape, layout, grids, sigma_scale)
    reduced_shape = network.get_reduced_shape(request.size, side) if side < network.input_side else None
    if reduced_shape is None:
        side = network.input_side
    grids = compute_grids(request.size, request.decoded_size, request.denoise, request.crf_side)
    return Scale(side, reduced_shape or input_shape, None, grids, max(grids.crf_size) / NOMINAL_SIDE)
