"""The routes that Label Studio calls on an ML back end."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json, to_json

from crispseg.models.errors import CrispsegError
from crispseg.service.errors import ClientDisconnectedError
from crispseg.service.http.body import decompress_body, read_body
from crispseg.service.http.handler import HandlerGetter, RequestHandler
from crispseg.service.http.openapi import UPLOAD_ERRORS, describe_errors, describe_request_body
from crispseg.service.http.response import ReservedResponse, translate_error
from crispseg.service.integrations.label_studio import PATH
from crispseg.service.integrations.label_studio.client import LabelStudioClient
from crispseg.service.integrations.label_studio.predictor import Predictor, get_model_version
from crispseg.service.integrations.label_studio.requests import (
    BatchTooLargeError,
    TaskImage,
    check_setup_request,
    parse_prediction_request,
)
from crispseg.service.logging_config import logger
from crispseg.service.settings import Settings

_JSON_BODY = describe_request_body({"application/json": {"type": "object"}})


def add_routes(router: APIRouter, get_handler: HandlerGetter, settings: Settings) -> None:
    """Add the back end to `router`: at `PATH` for the default model, and at `PATH/models/NAME` for each model."""
    token = settings.label_studio_token.get_secret_value() if settings.label_studio_token else None
    client = LabelStudioClient(str(settings.label_studio_url), token, settings.upload_timeout)

    async def get_health(request: Request, model: str | None = None) -> dict[str, str]:
        """The model is warm and able to serve."""
        handler = get_handler()
        await handler.check_ready()
        await handler.select_model(request, model)
        return {"status": "UP"}

    async def check_project(request: Request, model: str | None = None) -> dict[str, str]:
        """Checks that the labeling configuration in `schema` has brush labels for the model's classes."""
        handler = get_handler()
        model_info = await handler.select_model(request, model)
        await _read_request(request, handler, partial(check_setup_request, model_info.classes))
        return {"model_version": get_model_version(model_info)}

    async def predict(request: Request, model: str | None = None) -> Response:
        """Returns brush labels for each of `tasks`, whose images are fetched from Label Studio."""
        handler = get_handler()
        model_info = await handler.select_model(request, model)
        parse = partial(parse_prediction_request, model_info.classes)
        try:
            control, images = await _read_request(request, handler, parse)
        except BatchTooLargeError as error:
            # If Label Studio gets one result for several tasks, it sends them again one by one.
            return _join_responses([translate_error(error)])
        return await _predict_tasks(Predictor(request, handler, client, model_info, control), images)

    # Label Studio drops the query of a back end's URL, so the model's name is in the path.
    errors = UPLOAD_ERRORS | describe_errors(404)
    for prefix in (PATH, PATH + "/models/{model:path}"):
        router.get(f"{prefix}/health", responses=describe_errors(401, 404, 422, 503))(get_health)
        router.post(f"{prefix}/setup", responses=errors, openapi_extra=_JSON_BODY)(check_project)
        router.post(f"{prefix}/predict", responses=errors | describe_errors(502), openapi_extra=_JSON_BODY)(predict)


async def _read_request[Parsed](request: Request, handler: RequestHandler, parse: Callable[[bytes], Parsed]) -> Parsed:
    """Return what `parse` makes of the decompressed body of `request`, which counts against the limits until then."""
    reservation = handler.create_reservation()

    def parse_body(body: bytes) -> Parsed:
        content_encoding = request.headers.get("content-encoding", "")
        try:
            return parse(decompress_body(body, content_encoding, handler.settings, reservation))
        finally:
            reservation.release()  # this thread may outlive a cancelled request

    try:
        return await asyncio.to_thread(parse_body, await read_body(request, handler.settings, reservation))
    except CrispsegError as error:
        _log_error(str(error))
        raise
    finally:
        reservation.release()


async def _predict_tasks(predictor: Predictor, images: Sequence[TaskImage]) -> Response:
    """Return the predictions for `images`, or the first task's error if all of them fail."""
    responses = []
    for image in images:
        try:
            response = await predictor.predict_task(image)
        except ClientDisconnectedError:
            raise
        except CrispsegError as error:
            response = translate_error(error)
        if response.status_code != 200:
            _log_error(_get_error_message(response), task=image.task_id)
        responses.append(response)
    if all(response.status_code != 200 for response in responses):
        return responses[0]
    handler = predictor.handler
    return ReservedResponse(_join_responses(responses), handler.create_reservation(), handler.settings.response_timeout)


def _join_responses(responses: Sequence[Response]) -> Response:
    """Return the tasks' `responses` as one. A failed task's result is an empty list of predictions."""
    results = b",".join(response.body if response.status_code == 200 else b"[]" for response in responses)
    errors = [_get_error_message(response) for response in responses if response.status_code != 200]
    return Response(b'{"results":[%b],"errors":%b}' % (results, to_json(errors)), media_type="application/json")


def _get_error_message(response: Response) -> str:
    return from_json(bytes(response.body))["error"]


def _log_error(message: str, **fields: Any) -> None:
    """Label Studio shows only an error's status code, so the log has its message."""
    logger.warning("a request from Label Studio failed", extra={"error": message, **fields})
