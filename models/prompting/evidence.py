"""Measures how much each patch resembles the patches that have each label."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

# Each attention head's initial spatial σ, in patches. The first heads compare DINOv2's own features, which keeps the
# network general. The others compare learned embeddings.
INITIAL_SIGMAS = (2.0, 30.0, 4.0, 30.0, 8.0, 2.5)
INITIAL_INVERSE_TEMPERATURE = 12.0
HEAD_COUNT = len(INITIAL_SIGMAS)
LEARNED_HEAD_COUNT = 3
HEAD_CHANNELS = 64
ATTENTION_EVIDENCE_CHANNELS = 3 * HEAD_COUNT

RIDGE_CHANNELS = 192
RIDGE_PENALTY = 3e-3
# The error of the inverse falls to (1 - 1.9 × RIDGE_PENALTY) ** 2 ** iterations, or 5%.
INVERSE_ITERATIONS = 9
EPSILON = 1e-12
# The logit of a label that the prompt lacks. It is finite in float16.
ABSENT_LOGIT = -1e4


class PatchAffinity(nn.Module):
    """Attention weights between all patches of an image, by appearance and distance."""

    def __init__(self, input_channels: int) -> None:
        super().__init__()
        self.to_embeddings = nn.Linear(input_channels, LEARNED_HEAD_COUNT * HEAD_CHANNELS)
        self.log_sigmas = nn.Parameter(torch.tensor(INITIAL_SIGMAS).log())
        self.log_inverse_temperatures = nn.Parameter(torch.full([HEAD_COUNT], INITIAL_INVERSE_TEMPERATURE).log())

    def forward(self, tokens: Tensor) -> Tensor:
        """Return float32 (B, heads, N, N) for `tokens` (B, h, w, stages, C), with N = h·w. Each row sums to 1."""
        height, width = tokens.shape[1:3]
        tokens = tokens.flatten(1, 2)
        centered = tokens - tokens.mean(1, keepdim=True)
        fixed = normalize(centered[:, :, 1:], dim=-1, eps=1e-4).transpose(1, 2)
        learned = self.to_embeddings(tokens.flatten(2)).unflatten(2, (LEARNED_HEAD_COUNT, -1))
        learned = normalize(learned, dim=-1, eps=1e-4).transpose(1, 2)
        cosines = torch.cat([fixed @ fixed.mT, learned @ learned.mT], 1)

        rows = torch.arange(height, device=tokens.device, dtype=torch.float32)
        columns = torch.arange(width, device=tokens.device, dtype=torch.float32)
        row_distances = (rows[:, None] - rows).square()[:, None, :, None]
        column_distances = (columns[:, None] - columns).square()[None, :, None, :]
        squared_distances = (row_distances + column_distances).view(height * width, -1)
        # A patch doesn't attend to itself, so its evidence is independent of its own label in the prompt.
        squared_distances.fill_diagonal_(1e8)
        position_bias = squared_distances * (-0.5 * (-2 * self.log_sigmas.float()).exp()).view(-1, 1, 1)
        inverse_temperatures = self.log_inverse_temperatures.float().exp().view(-1, 1, 1)
        return torch.addcmul(position_bias, cosines, inverse_temperatures).softmax(-1)


def compute_attention_evidence(affinity: Tensor, probabilities: Tensor, label_bias: Tensor) -> Tensor:
    """Return (B, L, h, w, `ATTENTION_EVIDENCE_CHANNELS`): each head's support for each label, in three scalings.

    Args:
        affinity: The result of `PatchAffinity`.
        probabilities: Float32 (B, L, h, w). An unknown patch has only zeros.
        label_bias: (B, L, 1, 1): 0, or `ABSENT_LOGIT` for a label that the prompt lacks.
    """
    values = probabilities.flatten(2)
    support = (affinity.flatten(1, 2) @ values.mT).float().unflatten(1, (HEAD_COUNT, -1))
    log_support = (support.permute(0, 3, 2, 1) + EPSILON).log()
    logits = log_support + label_bias
    balanced_logits = logits - (values.sum(2) + 0.01).log()[..., None, None]
    evidence = torch.cat([log_support / 10, logits.softmax(1), balanced_logits.softmax(1)], 3)
    return evidence.unflatten(2, probabilities.shape[2:])


def compute_ridge_evidence(embeddings: Tensor, prompt: Tensor) -> Tensor:
    """Fit a ridge regression from `embeddings` (B, h, w, C) to `prompt` (B, L, h, w), and return its prediction."""
    with torch.autocast(prompt.device.type, enabled=False):
        inputs = normalize(embeddings.flatten(1, 2).float(), dim=2)
        targets = prompt.flatten(2)
        # A small label weighs more than its area, and all weights sum to 1.
        targets = targets * (targets.sum(2, keepdim=True) + 0.01).rsqrt()
        targets = targets / (targets.sum((1, 2), keepdim=True) + EPSILON)
        identity = torch.eye(inputs.shape[2], device=inputs.device)
        covariance = torch.baddbmm(identity, inputs.mT * targets.sum(1, keepdim=True), inputs, beta=RIDGE_PENALTY)
        # Newton-Schulz iteration, which unlike a solver is only matrix products. No eigenvalue exceeds 1 + the penalty.
        inverse = 1.9 * identity.expand_as(covariance)
        for _ in range(INVERSE_ITERATIONS):
            inverse = torch.baddbmm(inverse, inverse @ covariance, inverse, beta=2, alpha=-1)
        return (targets @ inputs @ inverse @ inputs.mT).view_as(prompt)
