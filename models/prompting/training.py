"""Trains the head of the prompt network."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from crispseg.models.prompting.network import ImageFeatures, PromptNetwork
from crispseg.models.prompting.synthesis import Batch, ExampleGenerator

MUON_LEARNING_RATE = 0.012
MUON_MOMENTUM = 0.9
ADAM_LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.03
WARMUP_STEPS = 40
# The loss of a degraded mask is smaller than that of scribbles, so it is multiplied by this.
MASK_LOSS_WEIGHT = 3
INTERMEDIATE_LOSS_WEIGHT = 0.15


class BatchSource(NamedTuple):
    """The arguments of one kind of training step."""

    generator: ExampleGenerator
    batch_size: int
    label_count: int


def _compute_level_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each example's cross entropy plus its soft Jaccard loss."""
    targets = avg_pool2d(targets, targets.shape[2] // logits.shape[2])
    log_probabilities = logits.log_softmax(1)
    cross_entropy = -(targets * log_probabilities).mean((2, 3)).sum(1)
    predicted = log_probabilities.exp() * targets.sum(1, keepdim=True)
    areas = targets.mean((2, 3))
    errors = (predicted - targets).abs().mean((2, 3))
    unions = (predicted.mean((2, 3)) + areas + errors) / 2
    jaccard = (errors / (unions + 0.004)).sum(1) / (areas > 0).sum(1).clamp(min=1)
    return cross_entropy + 1.5 * jaccard


def compute_losses(network: PromptNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the loss to minimize, and the final logits' mean losses for degraded masks and for scribbles."""
    with torch.autocast("cuda", torch.bfloat16, enabled=batch.images.is_cuda, cache_enabled=False):
        levels, *others = network.encode_images(batch.images)
        features = ImageFeatures([torch.cat([level, level]) for level in levels], *(torch.cat([x, x]) for x in others))
        all_logits = network.head["decoder"](features, batch.prompts)
    # A label that the prompt has lost can't be predicted.
    targets = torch.cat([batch.targets] * 2) * (batch.prompts.amax((2, 3), keepdim=True) > 0)
    *intermediate, final = (_compute_level_losses(logits, targets).view(2, -1).mean(1) for logits in all_logits)
    mask_loss, scribble_loss = final + INTERMEDIATE_LOSS_WEIGHT * sum(intermediate)
    return MASK_LOSS_WEIGHT * mask_loss + scribble_loss, final.detach()


class Optimizer:
    """Muon (Jordan et al. 2024) for the weight matrices, and Adam for the other parameters.

    PyTorch's Muon takes no convolution kernels, and its learning rate can't change inside a CUDA graph.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parameters = list(module.parameters())
        device = self._parameters[0].device
        named = dict(module.named_parameters())
        matrix_names = [name for name in named if name.endswith("weight") and len(named[name]) > 1]
        self._matrices = [named.pop(name) for name in matrix_names]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        self._muon_rate = torch.zeros((), device=device)
        self._adam_rate = torch.zeros((), device=device)
        self._adam = torch.optim.Adam(named.values(), self._adam_rate, (0.9, 0.98), fused=True, capturable=True)

    def set_rate_factor(self, factor: float) -> None:
        """Set the learning rates to `factor` times their peaks."""
        self._muon_rate.fill_(factor * MUON_LEARNING_RATE)
        self._adam_rate.fill_(factor * ADAM_LEARNING_RATE)

    def minimize_loss(self, loss: Tensor) -> None:
        """Take one step."""
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, 2.0)
        self._adam.step()
        with torch.no_grad():
            decay = 1 - self._muon_rate * WEIGHT_DECAY
            for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
                assert matrix.grad is not None
                momentum.lerp_(matrix.grad, 1 - MUON_MOMENTUM)
                update = _orthogonalize_matrix(matrix.grad.lerp(momentum, MUON_MOMENTUM).flatten(1))
                matrix.mul_(decay).addcmul_(update.reshape(matrix.shape), self._muon_rate, value=-1)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values near 1, by Muon's quintic Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def _capture_step(run_step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Return `run_step` as a CUDA graph. A step has thousands of small kernels, so launching them would dominate."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        losses = run_step()

    def replay_graph() -> Tensor:
        graph.replay()
        return losses

    return replay_graph


def train_head(network: PromptNetwork, sources: Sequence[BatchSource], deadline: float, peak_factor: float = 1) -> int:
    """Train `network.head` in place, and return the number of steps.

    Args:
        network: On the generators' device. On a GPU, its backbone should be in float16.
        sources: Steps cycle through these.
        deadline: The `time.monotonic()` at which training ends. The learning rates fall linearly until then.
        peak_factor: The factor on the peak learning rates.
    """
    optimizer = Optimizer(network.head)

    def make_step(source: BatchSource) -> Callable[[], Tensor]:
        def run_step() -> Tensor:
            loss, task_losses = compute_losses(network, source.generator.draw_batch(*source[1:]))
            optimizer.minimize_loss(loss)
            return task_losses

        return _capture_step(run_step) if network.mean.is_cuda else run_step

    steps = {source: make_step(source) for source in dict.fromkeys(sources)}
    start_time = time.monotonic()
    step_count = 0
    loss_sums = torch.zeros(len(sources), 2, device=network.mean.device)
    while (remaining := (deadline - time.monotonic()) / (deadline - start_time)) > 0:
        for index, source in enumerate(sources):
            step_count += 1
            optimizer.set_rate_factor(peak_factor * min(step_count / WARMUP_STEPS, 1, 1.5 * remaining))
            loss_sums[index] += steps[source]()
        mean_losses = loss_sums.cpu() / 50  # also keeps the host's clock in step with the device
        if step_count % (50 * len(sources)) == 0:
            print(f"step {step_count}: losses {mean_losses.double().numpy().round(3).tolist()}", flush=True)
            loss_sums.zero_()
    return step_count
