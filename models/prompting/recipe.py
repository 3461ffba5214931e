"""Trains the prompt network on a GPU: `python -m crispseg.models.prompting.recipe VOC ADE20K OUTPUT_FILE`."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from crispseg.models.data.class_list import ClassList
from crispseg.models.data.dataset import Sample, open_dataset
from crispseg.models.data.layouts import open_layout
from crispseg.models.imaging.palette import VOC_CLASSES
from crispseg.models.inference.jobs import limit_size
from crispseg.models.prompting.network import PromptNetwork
from crispseg.models.prompting.synthesis import CANVAS_SIDE, ExampleGenerator
from crispseg.models.prompting.training import BatchSource, train_head

# No VOC image with one of these is trained on, and ADE20K has only the general class "animal". They show how well the
# network handles classes that it wasn't trained on.
HELD_OUT_CLASSES = ("bird", "cat", "cow", "train")


def _reduce_sample(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample as `ExampleGenerator` takes it."""
    height, width = limit_size(sample.target.shape, CANVAS_SIDE)
    image = Image.fromarray(sample.pixels).resize((width, height))
    mask = Image.fromarray(sample.target.astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)
    return np.array(image), np.array(mask)


def _load_samples(directory: Path, max_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    layout = open_layout(directory)
    names = layout.read_split("train") or []
    class_list = layout.read_class_list() or ClassList(VOC_CLASSES)
    dataset = open_dataset(layout, class_list, names[:: -(-len(names) // max_count)])
    held_out_ids = [index for index, name in enumerate(dataset.class_list.names) if name in HELD_OUT_CLASSES]
    return [sample for sample in dataset.map_samples(_reduce_sample) if not np.isin(sample[1], held_out_ids).any()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path)
    parser.add_argument("ade20k", type=Path)
    parser.add_argument("output", type=Path, help="the .safetensors file to write")
    parser.add_argument("--images", type=int, default=2000, help="maximum number of images from each data set")
    parser.add_argument("--seconds", type=float, default=300, help="duration of training")
    arguments = parser.parse_args()

    device = torch.device("cuda")
    torch.set_float32_matmul_precision("high")
    voc = ExampleGenerator(_load_samples(arguments.voc, arguments.images), device)
    ade20k = ExampleGenerator(_load_samples(arguments.ade20k, arguments.images), device)
    network = PromptNetwork().to(device)
    network.backbone.half()
    sources = [BatchSource(voc, batch_size=12, label_count=4), BatchSource(ade20k, batch_size=6, label_count=8)]
    train_head(network, sources, deadline=time.monotonic() + arguments.seconds)
    save_file({key: value.half().contiguous() for key, value in network.head.state_dict().items()}, arguments.output)


if __name__ == "__main__":
    main()
