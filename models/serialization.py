"""Reads and writes a model directory: `model.json` holds the settings, and `weights.safetensors` the trained tensors.

In format version 2, the CRF's two kernel matrices are stored divided by the kernel weights in `model.json`, so an
edit to those weights takes effect. Version 1 stored them undivided, and is converted when it is read.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from safetensors.torch import load_file, save
from torch import Tensor, nn

from crispseg.kernels.crf import DEFAULT_PARAMS, CrfParams
from crispseg.models.atomic_write import write_directory_atomically
from crispseg.models.crf_rnn import CrfRnn
from crispseg.models.errors import ModelError
from crispseg.models.inference.jobs import NOMINAL_SIDE
from crispseg.models.networks.fcn import Fcn, get_architecture
from crispseg.models.networks.folded_linear import add_lora_adapters, merge_lora_adapters

CONFIG_FILE_NAME = "model.json"
WEIGHTS_FILE_NAME = "weights.safetensors"
FINGERPRINTS_FILE_NAME = "training_images.txt"
FORMAT_VERSION = 2
# The largest long side at which the network sees a whole image in one pass.
MAX_INPUT_SIDE = 1024

StateDict = dict[str, Tensor]
ColorChannel = Annotated[int, Field(ge=0, le=255)]


class ModelConfig(BaseModel):
    """The contents of `model.json`. A field that version 1 lacks defaults to version 1's behavior."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: Literal[1, 2] = 2
    architecture: str
    classes: list[str] = Field(min_length=2)
    colors: list[tuple[ColorChannel, ColorChannel, ColorChannel]] | None = None
    lora_rank: int = Field(default=0, ge=0)
    input_side: int = Field(default=NOMINAL_SIDE, gt=0, le=MAX_INPUT_SIDE)
    pixel_scale: float | None = Field(default=None, gt=0)  # see `Network.pixel_scale`
    crf: CrfParams = DEFAULT_PARAMS
    iterations: int = Field(default=5, ge=0)
    validation: dict[str, float] = {}  # mIoU on the validation images

    @model_validator(mode="after")
    def _check_color_count(self) -> Self:
        if self.colors is not None and len(self.colors) != len(self.classes):
            raise ValueError(f"there are {len(self.colors)} colors for {len(self.classes)} classes")
        return self


class Model(NamedTuple):
    """A network and its CRF."""

    network: Fcn
    crf: CrfRnn
    trained_modules: nn.ModuleDict  # the parts of both that are trained and saved


def build_model(config: ModelConfig) -> Model:
    """Return an untrained model on the CPU. Its LoRA adapters, if `config` has any, are not merged."""
    class_count = len(config.classes)
    network = Fcn(get_architecture(config.architecture), class_count, config.input_side)
    network.pixel_scale = config.pixel_scale
    crf = CrfRnn(class_count, config.iterations, config.crf)
    trained_modules = nn.ModuleDict({"head": network.head, "crf": crf})
    if config.lora_rank:
        trained_modules["lora"] = add_lora_adapters(network.backbone, config.lora_rank)
    return Model(network, crf, trained_modules)


def _get_kernel_weights(params: CrfParams) -> dict[str, float]:
    """Return the scalar weight of each of the CRF's kernel matrices, by the matrix's key in the state."""
    return {"crf.spatial_ker_weights": params.spatial_weight, "crf.bilateral_ker_weights": params.bilateral_weight}


def _divide_kernel_matrices(state: StateDict, params: CrfParams) -> StateDict:
    return state | {key: state[key] / weight for key, weight in _get_kernel_weights(params).items()}


def export_state(model: Model) -> StateDict:
    """Return the trained tensors of `model` on the CPU, as `weights.safetensors` stores them."""
    state = {}
    for key, tensor in model.trained_modules.state_dict().items():
        # The adapters are most of the file, and a GPU runs the merged weights in float16 anyway.
        dtype = torch.float16 if key.startswith("lora.") else tensor.dtype
        state[key] = tensor.to("cpu", dtype, copy=True).contiguous()
    return _divide_kernel_matrices(state, model.crf.params)


def restore_model(config: ModelConfig, state: StateDict) -> Model:
    """Return the model with the tensors of `export_state`, on the CPU and with its LoRA adapters merged."""
    model = build_model(config)
    kernel_matrices = {key: state[key] * weight for key, weight in _get_kernel_weights(config.crf).items()}
    model.trained_modules.load_state_dict(state | kernel_matrices)
    merge_lora_adapters(model.network.backbone)
    return model


def _convert_version_1_state(state: StateDict, params: CrfParams) -> StateDict:
    """Divide the kernel matrices by the weights that their training started from.

    Those are the weights in `params`, unless `model.json` was edited: then they are the defaults. The matrices
    change little in training, so their diagonals are nearest to the right candidate.
    """
    diagonals = [float(state[key].diagonal().mean()) for key in _get_kernel_weights(params)]

    def compute_distance(candidate: CrfParams) -> float:
        weights = list(_get_kernel_weights(candidate).values())
        return math.dist(diagonals, weights) if all(weights) else math.inf

    return _divide_kernel_matrices(state, min(DEFAULT_PARAMS, params, key=compute_distance))


def is_state_finite(state: Mapping[str, Tensor]) -> bool:
    """Return whether no tensor in `state` holds NaN or infinity."""
    return all(tensor.isfinite().all() for tensor in state.values())


def read_model(directory: Path) -> tuple[ModelConfig, Model]:
    """Load the model in `directory` onto the CPU.

    Raises:
        ModelError: if its format is newer than this release's, or its settings or weights are invalid.
    """
    config_path = directory / CONFIG_FILE_NAME
    text = config_path.read_text(encoding="utf-8-sig")
    if json.loads(text).get("format_version", 0) > FORMAT_VERSION:
        raise ModelError(f"{directory} was saved by a newer crispseg: upgrade to open it")
    try:
        config = ModelConfig.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        # pydantic appends the name of a union's first member to the field's.
        location = ".".join(map(str, first_error["loc"])).removesuffix(".float")
        raise ModelError(": ".join(filter(None, [str(config_path), location, first_error["msg"]]))) from error
    state = load_file(directory / WEIGHTS_FILE_NAME)
    if not is_state_finite(state):
        raise ModelError(f"{directory / WEIGHTS_FILE_NAME} holds NaN or infinite weights")
    if config.format_version == 1:
        state = _convert_version_1_state(state, config.crf)
    return config, restore_model(config, state)


def write_model(directory: Path, config: ModelConfig, state: StateDict, extra_files: Mapping[str, bytes]) -> None:
    """Create `directory` atomically from `config`, the `state` of `export_state`, and `extra_files` by name.

    Raises:
        OSError: if it can't be written, or if `directory` exists and isn't empty.
    """
    config = config.model_copy(update={"format_version": FORMAT_VERSION})
    files = {CONFIG_FILE_NAME: f"{config.model_dump_json(indent=2)}\n".encode(), WEIGHTS_FILE_NAME: save(state)}
    write_directory_atomically(directory.resolve(), {**files, **extra_files})


def read_training_fingerprints(directory: Path) -> frozenset[str]:
    """Return the fingerprints of the images that the model in `directory` was trained on, if it records them."""
    path = directory / FINGERPRINTS_FILE_NAME
    return frozenset(path.read_text().split()) if path.is_file() else frozenset()
