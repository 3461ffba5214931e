"""Runs a network on batches of images, and returns its logits as rows of scores."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from crispseg.kernels.runtime.dispatch import uses_triton
from crispseg.models.inference.jobs import Size
from crispseg.models.inference.preprocess import resize_image
from crispseg.models.networks.base import Network

# A batch is padded to the next of these sizes. Each costs one capture per input shape at startup.
GRAPH_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# cuDNN's attention is excluded, because it compiles for each new shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class CapturedGraph(NamedTuple):
    """A CUDA graph of the network, with its static input and output."""

    graph: torch.cuda.CUDAGraph
    images: Tensor
    scores: Tensor


class NetworkExecutor:
    """Runs a network eagerly, or as a CUDA graph once `capture_graphs` has been called."""

    def __init__(self, network: Network, device: torch.device, dtype: torch.dtype) -> None:
        """Prepare `network` for inference on `device`, in place. Scores have `dtype`."""
        self._device = device
        self._dtype = dtype
        self._can_capture = device.type == "cuda" and network.capturable
        self._network = network
        network.prepare_for_inference(device)
        self._graphs: dict[Size, dict[int, CapturedGraph]] = {shape: {} for shape in network.shapes}
        self._scores_sizes: dict[Size, Size] = {}  # for each input shape that has run
        # Neither a user's network nor `sdpa_kernel` is thread-safe.
        self._eager_lock = threading.Lock()

    def capture_graphs(self, max_batch_size: int) -> None:
        """Capture the network as CUDA graphs for batches of up to `max_batch_size`, on the current stream."""
        if not self._can_capture:
            return
        batch_sizes = [max_batch_size, *(size for size in reversed(GRAPH_BATCH_SIZES) if size < max_batch_size)]
        memory_pool = torch.cuda.graph_pool_handle()
        with sdpa_kernel(ATTENTION_BACKENDS):
            for input_shape, graphs in self._graphs.items():
                images = torch.zeros(max_batch_size, 3, *input_shape, device=self._device)
                for batch_size in batch_sizes:
                    self._run_network(images[:batch_size])
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                    scores = self._run_network(images[:batch_size])
                    graph.capture_end()
                    graphs[batch_size] = CapturedGraph(graph, images[:batch_size], scores)
                self._record_scores_size(input_shape, scores)

    def compute_scores(
        self, images: Sequence[Tensor], input_shape: Size, windows: Sequence[Size], use_graphs: bool
    ) -> Tensor:
        """Run the network on the current stream.

        Args:
            images: Each is uint8 (1, 3, h, w).
            input_shape: A shape that the network accepts.
            windows: For each image, the top-left part of `input_shape` that it is resized to.
            use_graphs: Whether a captured graph may be used. The graphs share their memory, so they must all run on
                one stream, and the scores are valid only until the next call on that stream.

        Returns:
            Scores (batch size, h', w', padded label count). The batch size may exceed `len(images)`.
        """
        graphs = self._graphs.get(input_shape, {})
        batch_sizes = [size for size in graphs if size >= len(images)]
        if not (use_graphs and batch_sizes):
            batch = torch.empty(len(images), 3, *input_shape, device=self._device)
            self._fill_batch(batch, images, windows)
            return self._run_eagerly(batch)
        captured = graphs[min(batch_sizes)]
        self._fill_batch(captured.images, images, windows)
        captured.graph.replay()
        return captured.scores

    def get_scores_size(self, input_shape: Size) -> Size:
        """Return the (h', w') of the scores for `input_shape`. If it has never run, it runs on the current stream."""
        if input_shape not in self._scores_sizes:
            self._run_eagerly(torch.zeros(1, 3, *input_shape, device=self._device))
        return self._scores_sizes[input_shape]

    def _run_eagerly(self, images: Tensor) -> Tensor:
        input_shape = images.shape[2], images.shape[3]
        with self._eager_lock, sdpa_kernel(ATTENTION_BACKENDS):
            scores = self._run_network(images)
            if input_shape not in self._scores_sizes:
                self._record_scores_size(input_shape, scores)
        return scores

    def _record_scores_size(self, input_shape: Size, scores: Tensor) -> None:
        # A network may cache tensors in its first run on a shape, and another stream may read them next.
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._scores_sizes[input_shape] = scores.shape[1], scores.shape[2]

    def _run_network(self, images: Tensor) -> Tensor:
        return self._network.compute_score_rows(images, self._dtype)

    def _fill_batch(self, batch: Tensor, images: Sequence[Tensor], windows: Sequence[Size]) -> None:
        """Resize each image into its window of `batch`. The rest of its input gets the mean color."""
        if any(window != batch.shape[2:] for window in windows):
            batch.copy_(self._network.mean)
        if uses_triton(self._device):
            from crispseg.kernels.downsample.cuda_batch import resize_batch  # imports Triton

            resize_batch(images, windows, batch)
            return
        for network_input, image, window in zip(batch, images, windows, strict=True):
            network_input[:, : window[0], : window[1]] = resize_image(image, window)[0]
