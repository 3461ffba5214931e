"""A network small enough to start many servers with, and that injects faults: `--model helpers.toy:create_network`."""

import time

import torch
from torch import nn

# The network labels each pixel with the nearest of these colors.
COLORS = {"black": (0, 0, 0), "red": (220, 30, 30), "green": (30, 200, 30), "<b>blue</b>\n": (30, 30, 220)}

# An image whose first pixel has one of these colors triggers a fault in its batch.
RAISE = (251, 3, 10)
HANG = (251, 3, 20)
SLOW = (251, 3, 30)
OUT_OF_MEMORY = (251, 3, 40)
OUT_OF_MEMORY_IN_BATCH = (251, 3, 50)  # succeeds when it runs alone
ASSERT = (251, 3, 60)  # a device-side assertion on a GPU

SLOW_SECONDS = 1
HANG_SECONDS = 600


class Network(nn.Module):
    classes = tuple(COLORS)
    mean = 0
    std = 1 / 255
    shapes = ((48, 64), (64, 48))

    def forward(self, images):
        inject_faults(images)
        reduced_images = nn.functional.avg_pool2d(images, 4)
        class_colors = images.new_tensor(list(COLORS.values()))[..., None, None]
        return -(reduced_images[:, None] - class_colors).norm(dim=2) / 60


def inject_faults(images):
    triggers = {tuple(color) for color in images[:, :, 0, 0].round().int().tolist()}
    if RAISE in triggers:
        raise RuntimeError("a secret detail")
    if HANG in triggers:
        time.sleep(HANG_SECONDS)
    if SLOW in triggers:
        time.sleep(SLOW_SECONDS)
    if OUT_OF_MEMORY in triggers or (OUT_OF_MEMORY_IN_BATCH in triggers and len(images) > 1):
        torch.empty(2**50, device=images.device)
    if ASSERT in triggers:
        images[torch.tensor([99], device=images.device)].sum().item()


def create_network():
    return Network()


class ReversedNetwork(Network):
    classes = tuple(reversed(COLORS))

    def forward(self, images):
        return super().forward(images).flip(1)


def create_reversed_network():
    return ReversedNetwork()
