"""The gateway's web interface: the dashboard, the JSON API, the metrics and the health check."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from lipgate_gateway.dashboard.routes import ApiRoutes
from lipgate_gateway.runtime import GatewayRuntime
from lipgate_service.web_server import WebServer

WEB_DIRECTORY = Path(__file__).parent / "web"
CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def mount_dashboard(server: WebServer, runtime: GatewayRuntime, page_path: str = "/") -> None:
    """Add all routes to `server`. Every route except `/health` requires the server's token."""
    server.public_paths.add("/health")
    server.app.add_routes(ApiRoutes(runtime).build_routes())
    add_static_routes(server.app, WEB_DIRECTORY, "/dashboard", page_path)


def add_static_routes(app: web.Application, directory: Path, url_prefix: str, page_path: str) -> None:
    """Serve the `index.html` of `directory` at `page_path`, and its other files under `url_prefix`."""
    for path in directory.iterdir():
        if path.suffix in CONTENT_TYPES:
            url_path = page_path if path.name == "index.html" else f"{url_prefix}/{path.name}"
            app.router.add_get(url_path, _make_file_handler(path))


def _make_file_handler(path: Path) -> Handler:
    async def serve_file(_: web.Request) -> web.Response:
        return web.Response(body=path.read_bytes(), content_type=CONTENT_TYPES[path.suffix], charset="utf-8")

    return serve_file
