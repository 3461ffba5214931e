"""Runs the prompt network on one image at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.models.inference.jobs import Size
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.prompting.network import PromptNetwork, get_prompt_size

# On a GPU, a prompt is padded to the next of these label counts. One with more labels runs eagerly.
GRAPH_LABEL_COUNTS = (4, 8, 16)
WARMUP_SHAPE = (56, 56)


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    image: Tensor
    prompt: Tensor
    log_probabilities: Tensor


class PromptExecutor:
    """On a GPU, the network runs in float16 as CUDA graphs. Threads and streams may share an executor."""

    def __init__(self, network: PromptNetwork, device: torch.device) -> None:
        """Move `network` to `device`, and capture its graphs. Other threads may use the device meanwhile."""
        network.prepare_for_inference(device)
        self.network = network
        self._device = device
        self._graphs: dict[tuple[Size, int], _CapturedGraph] = {}
        # The graphs share their memory, so each replay waits until the previous one's output has been read.
        self._graph_lock = threading.Lock()
        if device.type == "cuda":
            self._graph_released = torch.cuda.current_stream(device).record_event()
            with DeviceStreams(device).use_main_stream(), self._acquire_graphs():
                self._capture_graphs()
        else:  # compiles or loads the kernels
            self._run_network(torch.zeros(1, 3, *WARMUP_SHAPE), torch.ones(1, 1, *get_prompt_size(WARMUP_SHAPE)))

    def compute_log_probabilities(self, image: Tensor, prompt: Tensor) -> Tensor:
        """Run the network on the current stream.

        Args:
            image: Float32 (1, 3, H, W) of 0-255, with (H, W) in `network.shapes`.
            prompt: Float32 (1, L, *get_prompt_size((H, W))). See `PromptNetwork`.

        Returns:
            Float32 log-probabilities with the shape of `prompt`.
        """
        label_count = prompt.shape[1]
        padded_label_count = next((count for count in GRAPH_LABEL_COUNTS if count >= label_count), label_count)
        captured = self._graphs.get(((image.shape[2], image.shape[3]), padded_label_count))
        if captured is None:
            return self._run_network(image, prompt)
        with self._acquire_graphs():
            captured.image.copy_(image)
            captured.prompt.zero_()[:, :label_count] = prompt
            captured.graph.replay()
            return captured.log_probabilities[:, :label_count].clone()

    @contextmanager
    def _acquire_graphs(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)
        with self._graph_lock:
            stream.wait_event(self._graph_released)
            try:
                yield
            finally:
                self._graph_released.record(stream)

    def _capture_graphs(self) -> None:
        memory_pool = torch.cuda.graph_pool_handle()
        for label_count in reversed(GRAPH_LABEL_COUNTS):
            for input_shape in self.network.shapes:
                image = torch.zeros(1, 3, *input_shape, device=self._device)
                prompt = torch.ones(1, label_count, *get_prompt_size(input_shape), device=self._device)
                self._run_network(image, prompt)
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                log_probabilities = self._run_network(image, prompt)
                graph.capture_end()
                self._graphs[input_shape, label_count] = _CapturedGraph(graph, image, prompt, log_probabilities)
        # Another stream may read the converted weights and the cached position embeddings next.
        torch.cuda.current_stream(self._device).synchronize()

    def _run_network(self, image: Tensor, prompt: Tensor) -> Tensor:
        logits: Tensor = self.network(image, prompt)
        return logits.log_softmax(1)
