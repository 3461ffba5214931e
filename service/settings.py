"""The server's settings. Each is an option of `crispseg serve`, and a `CRISPSEG_*` environment variable.

`crispseg --help` imports this module, so it must import neither NumPy nor PyTorch.
"""

import os
from typing import Annotated, Any, Literal

from pydantic import Field, HttpUrl, SecretStr, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from crispseg.models.inference.batching import DEFAULT_MAX_BATCH_BYTES
from crispseg.models.inference.jobs import DEFAULT_CRF_SIDE, DEFAULT_MAX_WINDOWS
from crispseg.models.presets import DEFAULT_MODEL
from crispseg.service.errors import UsageError

MAX_WORKERS = 256


class _EnvironmentSource(EnvSettingsSource):
    """Splits `CRISPSEG_MODEL` at commas, and ignores a `CRISPSEG_PORT` that isn't meant for this server."""

    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        if "model" in values and not os.path.exists(values["model"]):  # a path may contain a comma
            values["model"] = [model.strip() for model in values["model"].split(",") if model.strip()]
        # Kubernetes sets this in every pod near a Service named crispseg.
        if values.get("port", "").startswith("tcp://"):
            del values["port"]
        return values


class Settings(BaseSettings):
    """The settings as the user gave them. Those that default to None depend on the device: see `ResolvedSettings`."""

    model_config = SettingsConfigDict(env_prefix="CRISPSEG_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    model: Annotated[list[str], NoDecode] = Field(
        default=[DEFAULT_MODEL],
        min_length=1,
        description="preset name, model directory, .pth checkpoint, Hugging Face model name, or module:factory; "
        "a server takes several, with the first as its default",
    )
    device: str | None = Field(default=None, description="cpu, cuda or cuda:N (default: the GPU if there is one)")
    host: str = Field(default="127.0.0.1", description="address to listen on")
    port: int = Field(default=8000, ge=0, le=65535, description="port to listen on; 0 selects a free port")
    api_key: SecretStr | None = Field(
        default=None,
        description="key that clients must send as `Authorization: Bearer KEY`; prefer CRISPSEG_API_KEY to the option",
    )
    workers: int | None = Field(
        default=None,
        ge=1,
        le=MAX_WORKERS,
        description="number of HTTP worker processes (default: 1 on the CPU, up to 12 with a GPU)",
    )
    jpeg_decoder: Literal["auto", "cpu", "gpu"] = Field(
        default="auto", description="where ordinary JPEGs are decoded; auto uses a GPU that has a hardware decoder"
    )
    crf_side: int = Field(
        default=DEFAULT_CRF_SIDE,
        ge=16,
        description="long side, in pixels, that a larger image is downsampled to for the CRF; windows may raise it",
    )
    max_windows: int = Field(
        default=DEFAULT_MAX_WINDOWS,
        ge=1,
        description="maximum number of windows at a scale that network_side=auto tries; 1 disables the search",
    )
    max_batch: int | None = Field(
        default=None,
        ge=1,
        description="maximum number of images in a batch (default: 16 on a GPU, 4 on the CPU, 1 on up to two cores)",
    )
    max_batch_bytes: int = Field(
        default=DEFAULT_MAX_BATCH_BYTES, ge=1, description="maximum estimated device memory of a batch, in bytes"
    )
    device_memory_share: float = Field(
        default=1, gt=0, le=1, description="maximum fraction of the GPU's memory to allocate"
    )
    max_queue: int | None = Field(
        default=None,
        ge=1,
        description="maximum number of requests running or queued (default: 256 on a GPU, 32 on the CPU)",
    )
    max_connections: int = Field(
        default=4096, ge=1, description="maximum number of connections to each HTTP worker; idle ones are closed first"
    )
    max_body_bytes: int = Field(
        default=100_000_000, ge=1, description="maximum size of a request body, before and after decompression"
    )
    max_pixels: int = Field(default=120_000_000, ge=1, description="maximum number of pixels in an image")
    max_image_side: int = Field(default=200_000, ge=1, description="maximum width or height of an image, in pixels")
    max_header_bytes: int = Field(default=65_536, ge=1024, description="maximum size of a request's line and headers")
    max_iterations: int = Field(
        default=50, ge=0, description="maximum number of mean-field iterations that a request may specify"
    )
    max_labels: int = Field(
        default=1000, ge=2, le=65535, description="maximum number of classes in a prediction to refine"
    )
    max_refine_pixels: int = Field(default=26_000_000, ge=1, description="maximum number of pixels to refine")
    max_refine_scores: int = Field(
        default=400_000_000, ge=1, description="maximum number of scores (pixels × classes) to refine"
    )
    max_probabilities: int = Field(
        default=128_000_000, ge=1, description="maximum number of values (pixels × classes) in format=probabilities"
    )
    max_job_bytes: int | None = Field(
        default=None,
        ge=1,
        description="maximum memory for the CRF of one request, in bytes (default: a share of the device's memory)",
    )
    max_bytes_in_flight: int = Field(
        default=1_000_000_000, ge=1, description="maximum size of all request bodies and unsent responses together"
    )
    max_pixels_in_flight: int = Field(
        default=400_000_000, ge=1, description="maximum total number of decoded pixels of all requests"
    )
    upload_timeout: float = Field(default=20, gt=0, description="seconds that an upload may stall")
    header_timeout: float = Field(default=20, gt=0, description="seconds in which a request's headers must arrive")
    response_timeout: float = Field(default=20, gt=0, description="seconds that a client may stall reading a response")
    startup_timeout: float = Field(
        default=600, gt=0, description="seconds without progress after which a starting process counts as hung"
    )
    request_timeout: float = Field(
        default=120, gt=0, description="maximum seconds from the end of an upload to its response"
    )
    hang_timeout: float = Field(
        default=120, gt=0, description="seconds without progress after which a running process is replaced"
    )
    shutdown_delay: float = Field(
        default=0, ge=0, description="seconds to keep serving after SIGTERM, while /readyz returns 503"
    )
    label_studio_url: HttpUrl | None = Field(
        default=None, description="Label Studio's address; turns on /v1/label-studio, which fetches images only from it"
    )
    label_studio_token: SecretStr | None = Field(
        default=None, description="access token for Label Studio; prefer CRISPSEG_LABEL_STUDIO_TOKEN to the option"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="minimum level to log; info logs every request"
    )

    def get_models(self) -> list[str]:
        """Return the models to serve, the default first."""
        return self.model

    def get_single_model(self) -> str:
        """Return the model of a command that runs only one. Raise `UsageError` if several are set."""
        model, *other_models = self.model
        if other_models:
            raise UsageError(f"this command runs one model, but {1 + len(other_models)} are set: give one --model")
        return model

    @field_validator("model", mode="before")
    @classmethod
    def _wrap_single_model(cls, model: object) -> object:
        return [model] if isinstance(model, str) else model

    @field_validator("api_key")
    @classmethod
    def _reject_blank_key(cls, api_key: SecretStr | None) -> SecretStr | None:
        if api_key is not None and not api_key.get_secret_value().strip():
            raise ValueError("the key is blank: set a key, or leave it unset")
        return api_key

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources of values for pydantic, highest priority first: arguments, then the environment."""
        return init_settings, _EnvironmentSource(settings_cls)


class ResolvedSettings(Settings):
    """The settings with every default filled in, as `settings_resolution.resolve_settings` returns them."""

    device: str
    workers: int
    jpeg_decoder: Literal["cpu", "gpu"] = "cpu"
    max_batch: int
    max_queue: int
    max_job_bytes: int
