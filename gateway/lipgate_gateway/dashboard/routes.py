"""The table of operations over HTTP: a query is a GET with URL parameters, and a command is a POST with JSON."""

import asyncio
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import web
from msgspec import inspect

from lipgate_gateway.api.operations import OPERATIONS, Operation, execute_operation
from lipgate_gateway.dashboard import csv_export, metrics, openapi
from lipgate_gateway.dashboard.responses import make_json_response, read_json_body, with_error_responses
from lipgate_gateway.runtime import GatewayRuntime
from lipgate_service.web_server import ROLE_KEY


class ApiRoutes:
    def __init__(self, runtime: GatewayRuntime) -> None:
        self._runtime = runtime

    def build_routes(self) -> list[web.RouteDef]:
        routes = [
            web.get("/health", self._handle_health),
            web.get("/metrics", self._handle_metrics),
            web.get("/api/openapi.json", self._handle_openapi),
            web.get("/dashboard/session", self._handle_session),
        ]
        for name, operation in OPERATIONS.items():
            handler = self._handle_command if operation.method == "POST" else self._handle_query
            routes.append(
                web.route(operation.method, f"/api/{name}", with_error_responses(partial(handler, operation)))
            )
            if name in csv_export.ROW_GENERATORS:
                routes.append(web.get(f"/api/{name}.csv", with_error_responses(partial(self._handle_csv, operation))))
        return routes

    async def _handle_query(self, operation: Operation, request: web.Request) -> web.Response:
        arguments = _parse_query_string(operation, request)
        return make_json_response(await execute_operation(self._runtime, operation.name, arguments))

    async def _handle_command(self, operation: Operation, request: web.Request) -> web.Response:
        client = "the API" if "Authorization" in request.headers else "the dashboard"
        arguments = await read_json_body(request)
        result = await execute_operation(self._runtime, operation.name, arguments, f"{client} from {request.remote}")
        return make_json_response(result)

    async def _handle_csv(self, operation: Operation, request: web.Request) -> web.Response:
        result = await execute_operation(self._runtime, operation.name, _parse_query_string(operation, request))
        generate_rows = csv_export.ROW_GENERATORS[operation.name]
        body = await asyncio.to_thread(csv_export.encode_csv, generate_rows(result))
        headers = {"Content-Disposition": f'attachment; filename="{operation.name}.csv"'}
        return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)

    async def _handle_health(self, _: web.Request) -> web.Response:
        """This route is unauthenticated, so it is cheap and discloses only a boolean."""
        is_healthy = not self._runtime.list_problems()
        return make_json_response({"ok": is_healthy}, HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _handle_metrics(self, _: web.Request) -> web.Response:
        text = metrics.render_metrics(self._runtime, await execute_operation(self._runtime, "status"))
        return web.Response(body=text.encode(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _handle_session(self, request: web.Request) -> web.Response:
        return make_json_response({"role": request[ROLE_KEY]})

    async def _handle_openapi(self, _: web.Request) -> web.Response:
        return make_json_response(openapi.build_openapi_document())


def _parse_query_string(operation: Operation, request: web.Request) -> dict[str, Any]:
    """Return the operation's arguments. A list is passed by repeating its parameter."""
    request_info = inspect.type_info(operation.request_type)
    assert isinstance(request_info, inspect.StructType)
    list_keys = {field.encode_name for field in request_info.fields if isinstance(field.type, inspect.CollectionType)}
    query = request.query
    return {key: query.getall(key) if key in list_keys else query[key] for key in query if key != "token"}
