"""The prompt network: a frozen DINOv2, an image encoder, and a decoder that runs once for each label.

All labels share the decoder's weights, and no weight belongs to a class. The decoder starts on DINOv2's patches, where
it compares each patch with those that the prompt labels, and then doubles the resolution three times.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, layer_norm, relu

from crispseg.kernels.transformer.encoder import is_encoder_supported
from crispseg.models.inference.jobs import Size
from crispseg.models.networks.base import IMAGENET_MEAN, IMAGENET_STD, Network
from crispseg.models.networks.dinov2 import Dinov2
from crispseg.models.networks.fcn import ARCHITECTURES
from crispseg.models.networks.fused import FusedDinov2
from crispseg.models.networks.hub import download_backbone
from crispseg.models.prompting.evidence import (
    ABSENT_LOGIT,
    ATTENTION_EVIDENCE_CHANNELS,
    RIDGE_CHANNELS,
    PatchAffinity,
    compute_attention_evidence,
    compute_ridge_evidence,
)
from crispseg.models.prompting.layers import Conv, CrossLabelBlock, ResidualBlock, TransposedConv, WindowAttention

ARCHITECTURE = ARCHITECTURES["dinov2s-fcn"]
WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
BACKBONE_STAGES = (3, 7, 10, 12)
TOKEN_CHANNELS = 384 * len(BACKBONE_STAGES)
# The prompt and the logits have this many cells along the side of a patch.
CELLS_PER_PATCH = 8
# The channels at 1, 2, 4 and 8 cells per patch.
IMAGE_CHANNELS = (128, 96, 48, 24)
LABEL_CHANNELS = (48, 32, 16, 8)
PROPAGATION_STEPS = 2
# A layer's output is multiplied by this to give logits, so that small weights reach confident ones.
LOGIT_SCALE = 4


class ImageFeatures(NamedTuple):
    """What the decoder needs of a batch of images. It doesn't depend on the prompt."""

    levels: list[Tensor]  # (B, h, w, C) for each entry of IMAGE_CHANNELS
    affinity: Tensor
    ridge_embeddings: Tensor


class ImageEncoder(nn.Module):
    """A U-Net on the image, whose coarsest level is DINOv2's tokens."""

    def __init__(self) -> None:
        super().__init__()
        patch_channels, *finer_channels = IMAGE_CHANNELS
        self.affinity = PatchAffinity(TOKEN_CHANNELS)
        self.to_ridge_embeddings = nn.Linear(TOKEN_CHANNELS, RIDGE_CHANNELS)
        self.from_tokens = nn.Linear(TOKEN_CHANNELS, patch_channels)
        self.stem = Conv(3, IMAGE_CHANNELS[3])
        self.downsamplers = nn.ModuleList(Conv(IMAGE_CHANNELS[i], IMAGE_CHANNELS[i - 1], stride=2) for i in (3, 2))
        self.upsamplers = nn.ModuleList(map(TransposedConv, IMAGE_CHANNELS, finer_channels))
        self.blocks = nn.ModuleList(map(ResidualBlock, finer_channels))

    def forward(self, pixels: Tensor, tokens: Tensor) -> ImageFeatures:
        """Encode normalized `pixels` (B, 8h, 8w, 3) and `tokens` (B, h, w, stages, C)."""
        skips = [self.stem(pixels)]
        for downsampler in self.downsamplers:
            skips.append(downsampler(relu(skips[-1])))
        levels = [self.from_tokens(tokens.flatten(3))]
        for upsampler, block in zip(self.upsamplers, self.blocks, strict=True):
            levels.append(block(upsampler(levels[-1]) + skips.pop()))
        return ImageFeatures(levels, self.affinity(tokens), self.to_ridge_embeddings(tokens.flatten(3)))


def _compute_logits(layer: nn.Module, hidden: Tensor, bias: Tensor) -> Tensor:
    return torch.add(bias, layer(hidden)[..., 0], alpha=LOGIT_SCALE)


class PatchStage(nn.Module):
    """Labels the patches from the prompt, and then propagates its own prediction among similar patches."""

    def __init__(self) -> None:
        super().__init__()
        channels = LABEL_CHANNELS[0]
        self.from_image = nn.Linear(IMAGE_CHANNELS[0], channels)
        self.from_prompt = nn.Linear(ATTENTION_EVIDENCE_CHANNELS + 6, channels)
        self.from_predictions = nn.ModuleList(
            nn.Linear(ATTENTION_EVIDENCE_CHANNELS, channels) for _ in range(PROPAGATION_STEPS)
        )
        self.blocks = nn.ModuleList(CrossLabelBlock(channels) for _ in range(PROPAGATION_STEPS + 1))
        self.to_logits = nn.Linear(channels, 1)

    def forward(self, features: ImageFeatures, prompt: Tensor, label_bias: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return each label's features (B, L, h, w, C), and the logits (B, L, h, w) after each step."""
        is_present = label_bias == 0
        context = self.from_image(features.levels[0])[:, None]
        known = prompt.sum(1, keepdim=True)
        regression = compute_ridge_evidence(features.ridge_embeddings, prompt)
        maps = torch.broadcast_tensors(
            prompt,
            known,
            known.mean((2, 3), keepdim=True),
            (prompt.mean((2, 3), keepdim=True) + 1e-5).log() / 10,
            2 * regression,
            torch.add(label_bias, regression, alpha=8).softmax(1),
        )
        evidence = [compute_attention_evidence(features.affinity, prompt, label_bias), torch.stack(maps, 4)]
        hidden = context + self.from_prompt(torch.cat(evidence, 4).to(context.dtype))
        hidden = self.blocks[0](hidden, is_present)
        logits = [_compute_logits(self.to_logits, hidden, label_bias)]
        for from_prediction, block in zip(self.from_predictions, self.blocks[1:], strict=True):
            propagated = compute_attention_evidence(features.affinity, logits[-1].softmax(1), label_bias)
            hidden = block(hidden + from_prediction(propagated.to(hidden.dtype)), is_present)
            logits.append(_compute_logits(self.to_logits, hidden, label_bias))
        return hidden, logits


class UpsamplingStage(nn.Module):
    """Doubles the resolution of each label's features and logits, from level `level` - 1 to `level`."""

    def __init__(self, level: int, margin: int, cross_label_block_count: int) -> None:
        super().__init__()
        self.level = level
        channels = LABEL_CHANNELS[level]
        self.attention = WindowAttention(IMAGE_CHANNELS[level - 1], IMAGE_CHANNELS[level], 2 ** (level - 1), margin)
        self.from_image = nn.Linear(IMAGE_CHANNELS[level], channels)
        self.from_coarse = TransposedConv(LABEL_CHANNELS[level - 1], channels)
        self.from_evidence = Conv(4, channels)
        self.cross_label_blocks = nn.ModuleList(CrossLabelBlock(channels) for _ in range(cross_label_block_count))
        self.block = ResidualBlock(channels)
        self.to_logits = nn.Linear(channels, 1)
        nn.init.zeros_(self.to_logits.weight)

    def forward(
        self, features: ImageFeatures, prompt: Tensor, label_bias: Tensor, hidden: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next `hidden` (B, L, 2h, 2w, C) and `logits` (B, L, 2h, 2w). `prompt` has that resolution."""
        coarse_features, fine_features = features.levels[self.level - 1 : self.level + 1]
        attended = self.attention(logits.softmax(1), coarse_features, fine_features)
        log_attended = (attended + 1e-3).log()
        prompt = prompt.to(attended.dtype)
        maps = attended, log_attended / 4, 2 * prompt, prompt.sum(1, keepdim=True).expand_as(prompt)
        evidence = self.from_evidence(torch.stack([part.to(attended.dtype) for part in maps], 4))
        hidden = self.from_coarse(hidden) + evidence + self.from_image(fine_features)[:, None]
        for block in self.cross_label_blocks:
            hidden = block(hidden, label_bias == 0)
        hidden = self.block(hidden)
        return hidden, _compute_logits(self.to_logits, hidden, label_bias + log_attended)


class PromptDecoder(nn.Module):
    """Maps an image's features and a prompt to logits."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_stage = PatchStage()
        self.upsampling_stages = nn.ModuleList(
            [
                UpsamplingStage(level=1, margin=2, cross_label_block_count=1),
                UpsamplingStage(level=2, margin=3, cross_label_block_count=1),
                UpsamplingStage(level=3, margin=2, cross_label_block_count=0),
            ]
        )

    def forward(self, features: ImageFeatures, prompt: Tensor) -> list[Tensor]:
        """Return the float32 logits (B, L, h, w) of each step. The last have the size of `prompt`.

        Args:
            features: The result of `ImageEncoder`.
            prompt: Float32 (B, L, 8h, 8w): each cell's label probabilities, or only zeros if it is unknown. A label
                that is zero everywhere gets about `ABSENT_LOGIT`, and doesn't affect the others.
        """
        label_bias = (prompt.amax((2, 3), keepdim=True) == 0) * ABSENT_LOGIT
        prompts = [prompt]
        for _ in self.upsampling_stages:
            prompts.append(avg_pool2d(prompts[-1], 2))
        hidden, logits = self.patch_stage(features, prompts.pop(), label_bias)
        for stage in self.upsampling_stages:
            hidden, stage_logits = stage(features, prompts.pop(), label_bias, hidden, logits[-1])
            logits.append(stage_logits)
        return logits


class PromptNetwork(Network):
    """Maps images (B, 3, 14h, 14w) of 0-255 and prompts (B, L, 8h, 8w) to logits of the prompts' shape."""

    capturable = True

    def __init__(self) -> None:
        """Download the backbone if necessary, and initialize the rest randomly. Raises `ModelError`."""
        super().__init__(ARCHITECTURE.shapes, IMAGENET_MEAN, IMAGENET_STD)
        self.backbone = Dinov2(download_backbone(ARCHITECTURE.repository, ARCHITECTURE.revision), BACKBONE_STAGES)
        self.head = nn.ModuleDict({"encoder": ImageEncoder(), "decoder": PromptDecoder()})
        self._fused_backbone: FusedDinov2 | None = None

    def prepare_for_inference(self, device: torch.device) -> None:
        self.to(device)
        if is_encoder_supported(device):
            self._fused_backbone = FusedDinov2(self.backbone, self.mean, self.std)
        super().prepare_for_inference(device)

    def encode_images(self, images: Tensor) -> ImageFeatures:
        """Return the features of `images` (B, 3, 14h, 14w) of 0-255."""
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            tokens = self._compute_tokens(images)
            tokens = layer_norm(tokens, tokens.shape[-1:])
            pixels = interpolate(images, get_prompt_size((images.shape[2], images.shape[3])), mode="bilinear")
            pixels = self.normalize(pixels).to(tokens.dtype, memory_format=torch.channels_last)
        return self.head["encoder"](pixels.movedim(1, 3), tokens)

    def _compute_tokens(self, images: Tensor) -> Tensor:
        """Return the backbone's features as (B, h, w, stages, C)."""
        backbone = self.backbone
        if self._fused_backbone is None:
            pixels = self.normalize(images).to(backbone.patch_weight.dtype, memory_format=torch.channels_last)
            return torch.stack([feature.movedim(1, 3) for feature in backbone(pixels)], 3)
        tokens = self._fused_backbone.compute_tokens(images)[:, 1:]
        tokens = torch.addcmul(backbone.norm_bias, tokens, backbone.norm_weight)
        return tokens.unflatten(1, self._fused_backbone.get_grid_size(images))

    def forward(self, images: Tensor, prompts: Tensor) -> Tensor:
        return self.head["decoder"](self.encode_images(images), prompts)[-1]


def get_prompt_size(input_shape: Size) -> Size:
    """Return the size of the prompt and of the logits, for an image of `input_shape`."""
    height, width = (length // ARCHITECTURE.stride * CELLS_PER_PATCH for length in input_shape)
    return height, width


def load_prompt_network() -> PromptNetwork:
    """Return the trained network. Raises `ModelError` if its backbone can't be downloaded."""
    network = PromptNetwork()
    network.head.load_state_dict(load_file(WEIGHTS_PATH))
    return network
