"""The web server for a kiosk browser."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from lipgate_edge.devices.browser import WEB_DIRECTORY, Browser
from lipgate_edge.settings import KioskSettings
from lipgate_link.keys import Bundle
from lipgate_link.protocol.session import derive_key
from lipgate_service.web_server import WebServer

_TOKEN_BYTES = 16
_STATIC_ROUTES = {
    "/": ("kiosk.html", "text/html"),
    "/kiosk.css": ("kiosk.css", "text/css"),
    "/kiosk.js": ("kiosk.js", "text/javascript"),
}


def create_kiosk_server(settings: KioskSettings, bundle: Bundle, browser: Browser) -> WebServer:
    """Return the server, not yet started.

    Its token is derived from the appliance's key, so the URL stays valid across restarts without being stored.
    """
    token = derive_key(bundle.key, "kiosk", bundle.name, _TOKEN_BYTES).hex()
    login_hint = "`lipgate edge --kiosk-url` prints the token."
    server = WebServer(settings.listen, token, hosts=settings.hosts, login_hint=login_hint)
    browser.mount(server.app)
    for route, (file_name, content_type) in _STATIC_ROUTES.items():
        server.app.router.add_get(route, _create_file_handler(file_name, content_type))
    return server


def _create_file_handler(file_name: str, content_type: str) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def serve_file(_request: web.Request) -> web.Response:
        return web.Response(body=(WEB_DIRECTORY / file_name).read_bytes(), content_type=content_type, charset="utf-8")

    return serve_file
