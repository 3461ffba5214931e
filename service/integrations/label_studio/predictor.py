"""Makes one task's prediction, on the same path and within the same limits as an upload."""

from dataclasses import dataclass

import httpx2
from fastapi import Request, Response
from pydantic_core import to_json
from starlette.types import Message

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.limits import ReservePixels
from crispseg.models.inference.jobs import Result
from crispseg.service.engine.tasks.segment import create_segment_task
from crispseg.service.errors import UploadTimeoutError, UpstreamError
from crispseg.service.http.handler import DecodedRequest, RequestHandler
from crispseg.service.integrations.label_studio.brush import create_prediction
from crispseg.service.integrations.label_studio.client import LabelStudioClient
from crispseg.service.integrations.label_studio.label_config import BrushControl
from crispseg.service.integrations.label_studio.requests import TaskImage
from crispseg.service.ipc.messages import ModelInfo
from crispseg.service.options import SegmentOptions

_BODY_HEADERS = (b"content-length", b"content-encoding")


def get_model_version(model_info: ModelInfo) -> str:
    """Return the name that Label Studio files the model's predictions under."""
    return f"crispseg-{model_info.name}"


@dataclass(frozen=True)
class Predictor:
    """Makes the predictions for the tasks of `request`, whose body has been read."""

    request: Request
    handler: RequestHandler
    client: LabelStudioClient
    model_info: ModelInfo
    control: BrushControl

    async def predict_task(self, image: TaskImage) -> Response:
        """Return a response whose body is the prediction for `image`, or the error in decoding or inference.

        Raises:
            CrispsegError: if the image can't be fetched, and as `RequestHandler.handle`.
        """
        if image.url is None:
            raise InvalidInputError("the task's data has no URL for the <Image> of the labeling configuration")
        async with self.client.open_image(self.client.resolve_image_url(image.url, image.task_id)) as download:
            try:
                return await self.handler.handle(self._convert_to_upload(download), self._decode_image)
            except UploadTimeoutError:
                raise UpstreamError("the download of the image from Label Studio stalled") from None

    def _convert_to_upload(self, download: httpx2.Response) -> Request:
        """Return `request` with the body of `download` in place of its own. It still reports a disconnect."""
        chunks = download.aiter_raw()

        async def receive() -> Message:
            if download.is_closed:
                return await self.request.receive()
            chunk = await anext(chunks, b"")
            return {"type": "http.request", "body": chunk, "more_body": not download.is_closed}

        headers = [(name.lower(), value) for name, value in download.headers.raw if name.lower() in _BODY_HEADERS]
        return Request({**self.request.scope, "headers": headers}, receive)

    def _decode_image(self, image: bytes, reserve_pixels: ReservePixels) -> DecodedRequest:
        options = SegmentOptions(format="json")  # which makes the job compute the confidence
        task = create_segment_task(image, options, self.model_info, self.handler.settings, reserve_pixels)
        return DecodedRequest(task, self._encode_prediction)

    def _encode_prediction(self, result: Result) -> Response:
        return Response(to_json(create_prediction(result, self.control, get_model_version(self.model_info))))
