"""JSON request bodies and responses. An error response is `{"error": message}`."""

from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lipgate_errors import InputError


def make_json_response(value: object, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def read_json_body(request: web.Request) -> dict[str, Any]:
    """Return the body's JSON object, or {} for an empty body. Raises `InputError` for anything else."""
    body = await request.read()
    try:
        return msgspec.json.decode(body or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the body must be a JSON object ({error})") from None


def with_error_responses(handler: Handler) -> Handler:
    """Wrap `handler` so that a `ValueError` gives status 400, an oversized body 413 and an `OSError` 503."""

    async def handle_request(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            message = f"the body is over {request.client_max_size >> 20} MB"
            return make_json_response({"error": message}, HTTPStatus.CONTENT_TOO_LARGE)
        except (ValueError, msgspec.ValidationError) as error:
            return make_json_response({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        except OSError as error:
            return make_json_response({"error": str(error)}, HTTPStatus.SERVICE_UNAVAILABLE)

    return handle_request
