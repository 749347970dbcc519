import asyncio

import aiohttp
import pytest
from aiohttp import web

from lipgate_errors import ResourceError
from lipgate_service.web_server import WebServer

PAGE_HEADERS = {"Accept": "text/html"}
AUTH_HEADERS = {"Authorization": "Bearer secret"}


async def handle_request(request):
    websocket = web.WebSocketResponse()
    if not websocket.can_prepare(request):
        return web.Response(text="hello")
    await websocket.prepare(request)
    await websocket.send_str("hello")
    await websocket.receive()
    return websocket


def run_with_server(check):
    """Await `check(server, client)` against a server that answers "hello" on every path."""

    async def serve_and_check():
        server = WebServer(
            token="secret", hosts=["Panel.example"], public_paths=["/health"], origins=["http://dev:5173/"]
        )
        server.read_only_token = "viewer"
        server.app.router.add_route("*", "/{any:.*}", handle_request)
        cookie_jar = aiohttp.CookieJar(unsafe=True)
        async with server, aiohttp.ClientSession(server.origin, cookie_jar=cookie_jar) as client:
            assert server.host == "127.0.0.1"
            await check(server, client)

    asyncio.run(serve_and_check())


@pytest.mark.parametrize(
    ("path", "headers", "expected_status"),
    [
        ("/", {}, 401),
        ("/?token=wrong", {}, 401),
        ("/", {"Authorization": "Bearer é"}, 401),
        ("/health", {}, 200),
        ("/", AUTH_HEADERS, 200),
        ("/", AUTH_HEADERS | {"Host": "panel.example:80"}, 200),
        ("/", AUTH_HEADERS | {"Host": "rebound.example"}, 421),
        ("/health", {"Host": "rebound.example"}, 421),
        ("/", AUTH_HEADERS | {"Origin": "http://127.0.0.1:1"}, 403),
        ("/", AUTH_HEADERS | {"Origin": "null"}, 403),
        ("/", AUTH_HEADERS | {"Origin": "http://dev:5173"}, 200),
        ("/", {"Origin": "http://dev:5173"}, 401),
        ("/", AUTH_HEADERS | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ("/", AUTH_HEADERS | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_request_authorisation(path, headers, expected_status):
    async def check_response(_server, client):
        response = await client.get(path, headers=headers)
        assert response.status == expected_status
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]

    run_with_server(check_response)


def test_query_token_logs_in_and_is_removed_from_url():
    async def check_login(_server, client):
        response = await client.get("/map?token=secret&floor=2", headers=PAGE_HEADERS)
        assert await response.text() == "hello"
        assert response.url.path_qs == "/map?floor=2"
        await client.post("/logout")
        assert (await client.get("/")).status == 401

    run_with_server(check_login)


def test_sign_out_ends_the_session_and_its_websockets_on_the_server():
    async def check_sign_out(server, client):
        async with aiohttp.ClientSession(server.origin, cookie_jar=aiohttp.CookieJar(unsafe=True)) as other_client:
            for browser in client, other_client:
                await browser.post("/login", data={"token": "secret"})
            copied_cookies = {cookie.key: cookie.value for cookie in client.cookie_jar}
            await client.get("/?token=secret", headers=PAGE_HEADERS)  # must not start a second session
            async with client.ws_connect("/") as websocket:
                assert await websocket.receive_str() == "hello"
                await client.post("/logout")
                assert (await websocket.receive(timeout=60)).type == aiohttp.WSMsgType.CLOSED
            assert (await client.get("/", cookies=copied_cookies)).status == 401
            assert (await other_client.get("/")).status == 200

    run_with_server(check_sign_out)


def test_read_only_token_and_its_session_only_read():
    async def check_read_only(_server, client):
        assert (await client.post("/?token=viewer")).status == 403
        assert (await client.post("/login", data={"token": "viewer"})).status == 200
        assert [(await client.request(method, "/")).status for method in ("GET", "POST", "DELETE")] == [200, 403, 403]
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await client.ws_connect("/")
        await client.post("/login", data={"token": "secret"})
        assert (await client.post("/")).status == 200

    run_with_server(check_read_only)


def test_login_form_accepts_only_the_token():
    async def check_form(_server, client):
        assert "<form" in await (await client.get("/", headers=PAGE_HEADERS)).text()
        assert (await client.post("/login", data={"token": "wrong"})).status == 401
        assert await (await client.post("/login", data={"token": "secret"})).text() == "hello"

    run_with_server(check_form)


def test_websocket_requires_token_and_same_origin():
    async def check_websocket(server, client):
        for options in {}, {"headers": AUTH_HEADERS, "origin": "http://other.example"}:
            with pytest.raises(aiohttp.WSServerHandshakeError):
                await client.ws_connect("/", **options)
        async with client.ws_connect("/?token=secret", origin=server.origin) as websocket:
            assert await websocket.receive_str() == "hello"

    run_with_server(check_websocket)


def test_port_conflict_error_names_the_address():
    async def check_conflict(server, _client):
        with pytest.raises(ResourceError, match=f"cannot listen on 127.0.0.1:{server.port}"):
            await WebServer(str(server.port)).__aenter__()

    run_with_server(check_conflict)
