"""The optimization loop: first the network alone, then the network and the CRF together."""

import math
import time
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm import tqdm

from crispseg.models.errors import TrainingError
from crispseg.models.inference.jobs import NOMINAL_SIDE
from crispseg.models.losses import DenseCrfLoss
from crispseg.models.networks.fcn import get_architecture
from crispseg.models.serialization import Model, export_state, is_state_finite
from crispseg.models.training.augmentation import CropSampler
from crispseg.models.training.batches import BatchSource, CachedBatches, FreshBatches
from crispseg.models.training.checkpoint import CheckpointFile, Progress
from crispseg.models.training.config import TrainingConfig
from crispseg.models.training.loss import compute_class_weights, compute_loss
from crispseg.models.training.plan import TrainingPlan
from crispseg.models.training.sample_store import SampleStore

CHECKPOINT_SECONDS = 30
WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 5.0
# Peak learning rates while the CRF is trained: the network's, as a fraction of its first peak, and the CRF's.
# Higher rates fit the training images more closely, and other images less.
JOINT_RATE_FRACTION = 0.05
CRF_LEARNING_RATE = 1e-3
# The dense CRF loss favors any uniform prediction, so its weight rises from 0 over this fraction of the first phase.
CRF_LOSS_WARMUP_FRACTION = 1 / 3
# A loss this many times that of a uniform prediction means that training has diverged.
DIVERGED_LOSS_RATIO = 10
# Reading the loss waits for the GPU, so it is done only this often.
LOSS_INTERVAL_STEPS = 20


def _choose_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if is_native else torch.float32


def _compute_rate_fraction(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, then a cosine decay."""
    return min((step + 1) / (WARMUP_FRACTION * step_count), (1 + math.cos(math.pi * step / step_count)) / 2)


class TrainingLoop:
    """Optimizes `model` in place, and keeps its progress in `checkpoint`."""

    def __init__(
        self,
        model: Model,
        store: SampleStore,
        config: TrainingConfig,
        plan: TrainingPlan,
        checkpoint: CheckpointFile,
        device: torch.device,
    ) -> None:
        self.model = model
        self.config = config
        self.plan = plan
        self.checkpoint = checkpoint
        self.device = device
        self.seed = zlib.crc32(str(config.seed).encode())
        self.autocast_dtype = _choose_autocast_dtype(device)
        self.class_weights = compute_class_weights(store.class_pixel_counts, config.class_balance).to(device)
        model.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        model.crf.to(device)
        model.crf.params = model.crf.params.scale_sigma_xy(plan.scale.input_side / NOMINAL_SIDE)
        self.batches = self._create_batch_source(CropSampler(store, plan.crop_side, self.seed, device))
        groups = [
            {"params": module.parameters(), "name": name, "weight_decay": 0 if name == "crf" else WEIGHT_DECAY}
            for name, module in model.trained_modules.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    def _create_batch_source(self, sampler: CropSampler) -> BatchSource:
        if self.plan.lora_rank or self.device.type == "cuda":
            return FreshBatches(sampler, self._extract_features, self.config.batch_size)
        architecture = get_architecture(self.config.architecture)
        return CachedBatches(
            sampler,
            self._extract_features,
            self.config.batch_size,
            self.plan.step_count,
            self.plan.crops_per_epoch,
            part_side=architecture.round_to_stride(self.config.crop),
            stride=architecture.stride,
        )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype != torch.float32)

    def _extract_features(self, images: Tensor) -> Sequence[Tensor]:
        with self._autocast():
            return self.model.network.extract_features(images.float())

    def _compute_step_loss(self, step: int) -> Tensor:
        # All randomness follows from the step, so that a resumed run equals an uninterrupted one.
        torch.manual_seed(self.seed + step)
        (images, targets), features = self.batches.get_batch(step)
        with self._autocast():
            logits = self.model.network.head(features)
        logits = logits.float().contiguous()
        # Twice the logits' resolution is enough to place their boundaries.
        upsampled = interpolate(logits, scale_factor=2, mode="bilinear")
        if step < self.plan.network_step_count:
            output = upsampled
            targets = interpolate(targets[:, None].float(), upsampled.shape[2:], mode="nearest-exact")[:, 0]
        else:
            output = self.model.crf(interpolate(logits, targets.shape[1:], mode="bilinear"), images)
        loss = compute_loss(output, targets, self.class_weights, self.config.overlap)
        return loss + self._compute_crf_loss(upsampled, images, step) if self.plan.crf_loss_weight else loss

    def _compute_crf_loss(self, logits: Tensor, images: Tensor, step: int) -> Tensor:
        """Return the weighted dense CRF loss at the resolution of `logits`, with the σ of the model's CRF."""
        params = self.model.crf.params.scale_sigma_xy(logits.shape[-1] / images.shape[-1])
        crf_loss = DenseCrfLoss(params.bilateral_sigma_xy, params.bilateral_sigma_color)
        guide = interpolate(images, logits.shape[2:], mode="nearest-exact")
        warmup = min(1, (step + 1) / (CRF_LOSS_WARMUP_FRACTION * self.plan.network_step_count))
        return warmup * self.plan.crf_loss_weight * crf_loss(logits, guide)

    def _set_learning_rates(self, step: int) -> None:
        crf_step = step - self.plan.network_step_count
        if crf_step < 0:
            fraction = _compute_rate_fraction(step, self.plan.network_step_count)
            network_fraction = fraction
        else:
            fraction = _compute_rate_fraction(crf_step, self.plan.crf_step_count)
            network_fraction = fraction * JOINT_RATE_FRACTION
        rates = {
            "head": network_fraction * self.config.learning_rate,
            "lora": network_fraction * self.config.lora_learning_rate,
            "crf": fraction * CRF_LEARNING_RATE,
        }
        for group in self.optimizer.param_groups:
            group["lr"] = rates[group["name"]]

    def _check_convergence(self, loss: float) -> None:
        """Raise `TrainingError` if `loss` or the weights show that training has diverged."""
        uniform_loss = math.log(len(self.class_weights)) + self.config.overlap + self.plan.crf_loss_weight
        if loss < DIVERGED_LOSS_RATIO * uniform_loss and is_state_finite(export_state(self.model)):
            return
        raise TrainingError(
            f"training has diverged (the loss is {loss:.3g}), so no model is saved: "
            f"remove {self.checkpoint.path} if it exists, and train with a lower --learning-rate"
        )

    def _resume(self) -> int:
        """Load the checkpoint if there is one, and return the next step."""
        progress = self.checkpoint.load()
        if progress is None:
            return 0
        self.model.trained_modules.load_state_dict(progress.weights)
        self.optimizer.load_state_dict(progress.optimizer_state)
        tqdm.write(f"resuming at step {progress.step} of {self.plan.step_count}")
        return progress.step

    def _save_checkpoint(self, next_step: int) -> None:
        self.checkpoint.save(Progress(next_step, self.model.trained_modules.state_dict(), self.optimizer.state_dict()))

    def run(self) -> None:
        """Run the remaining steps.

        Raises:
            TrainingError: if the checkpoint can't be read or written, or if training diverges. The checkpoint then
                keeps the last state that had not diverged.
        """
        first_step = self._resume()
        step_count = self.plan.step_count
        next_checkpoint_time = 0.0
        self.model.network.train()
        steps = tqdm(
            range(first_step, step_count), "training", step_count, initial=first_step, unit="step", disable=None
        )
        for step in steps:
            self._set_learning_rates(step)
            loss = self._compute_step_loss(step)
            self.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.trained_modules.parameters(), MAX_GRADIENT_NORM)
            self.optimizer.step()
            if step % LOSS_INTERVAL_STEPS == 0:
                steps.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if time.monotonic() > next_checkpoint_time or step + 1 == step_count:
                self._check_convergence(self._compute_served_loss(step))
                self._save_checkpoint(step + 1)
                next_checkpoint_time = time.monotonic() + CHECKPOINT_SECONDS

    @torch.no_grad()
    def _compute_served_loss(self, step: int) -> float:
        """Return the loss of `step`'s batch under the updated weights, with the head in evaluation mode."""
        self.model.network.eval()
        loss = self._compute_step_loss(step).item()
        self.model.network.train()
        return loss
