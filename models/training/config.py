"""The settings of a training run. Each field is an option of `crispseg train`."""

from pydantic import BaseModel, ConfigDict, Field


class TrainingConfig(BaseModel):
    """The settings of a training run. `plan.make_training_plan` fills in those that are None."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    architecture: str = Field(default="dinov2s-fcn", description="dinov2s-fcn, dinov2b-fcn or resnet50-fcn8s")
    epochs: int | None = Field(
        default=None, gt=0, description="passes over the images without the CRF; by default 20, or more for few images"
    )
    crf_epochs: int = Field(default=3, ge=0, description="further passes that train the network and the CRF together")
    batch_size: int = Field(default=8, gt=0, description="crops in each step")
    crop: int = Field(default=308, gt=0, description="side of a crop, per 500 pixels of the network's input")
    network_side: int | None = Field(
        default=None,
        ge=64,
        description="long side, in pixels, that a typical image is resized to; by default it follows the masks",
    )
    learning_rate: float = Field(default=2e-3, gt=0, description="peak learning rate of the head")
    lora_rank: int | None = Field(
        default=None,
        ge=0,
        description="rank of the LoRA adapters on the backbone, or 0 to freeze it; by default 16 on a GPU, else 0",
    )
    lora_learning_rate: float = Field(default=2e-4, gt=0, description="peak learning rate of the LoRA adapters")
    class_balance: float = Field(
        default=0.5, ge=0, le=1, description="a class's weight in the loss is its pixel count to minus this power"
    )
    overlap: float = Field(default=0.5, ge=0, description="weight of the soft IoU loss that is added to cross-entropy")
    crf_loss: float | None = Field(
        default=None, ge=0, description="weight of the dense CRF loss; by default 1 if the labels are sparse, else 0"
    )
    seed: int = Field(default=0, description="seed for the initial weights, the order of the images and the crops")
