"""The HTTP server behind every page: loopback by default, token authentication, and Host and Origin checks."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Iterable
from html import escape
from http import HTTPStatus
from pathlib import Path
from typing import Self
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from lipgate_service.addresses import (
    LOOPBACK_HOST,
    create_listen_error,
    create_server_tls_context,
    format_address,
    parse_address,
)
from lipgate_service.web_sessions import Role, Session, SessionStore, is_equal_secret

DEFAULT_PORT = 8080
MAX_BODY_BYTES = 1 << 20
MAX_LOGIN_BODY_BYTES = 4096
SHUTDOWN_TIMEOUT_S = 0.5
TOKEN_BYTES = 24
READ_ONLY_METHODS = ("GET", "HEAD")
ROLE_KEY = web.RequestKey[Role]("role")  # set on every authenticated request
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; object-src 'none'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
LOGIN_PAGE_TEMPLATE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Sign in · lipgate</title>
<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">
<style nonce="{nonce}">:root{{color-scheme:light dark;font:16px/1.5 system-ui,sans-serif}}
form{{display:grid;gap:.7rem;max-width:22rem;margin:18vh auto;padding:1rem}}h1,p{{margin:0}}
input,button{{font:inherit;padding:.6rem;border-radius:.4rem;border:1px solid #888}}
button{{background:#1d6b62;color:#fff;border:0;cursor:pointer}}[role=alert]{{color:#d0453a}}</style>
<form method="post" action="/login"><h1>lipgate</h1><p>{hint}</p><label for="token">Token</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
<p role="alert">{error_message}</p><button>Sign in</button></form></html>"""


def generate_token() -> str:
    return secrets.token_urlsafe(TOKEN_BYTES)


class WebServer:
    """Add routes to `app`, then enter the server with `async with`. Port 0 selects a free port.

    Every request outside `public_paths`, including WebSockets, needs the token: as `Authorization: Bearer`, or as the
    cookie that `/login` or a first visit with `?token=` sets. `hosts` are additional accepted `Host` names, and
    `origins` are the other sites that may send requests. A handler's headers override `SECURITY_HEADERS`.
    `read_only_token`, if set, is accepted in the same ways, but only for GET and HEAD, and not for a WebSocket.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        token: str | None = None,
        *,
        hosts: Iterable[str] = (),
        public_paths: Iterable[str] = (),
        origins: Iterable[str] = (),
        certificate: Path | None = None,
        key: Path | None = None,
        max_body_bytes: int = MAX_BODY_BYTES,
        sessions: SessionStore | None = None,
        login_hint: str = "The token is in the address that the service printed when it started.",
    ) -> None:
        self.host, self.port = parse_address(listen, DEFAULT_PORT)
        self.token = token or generate_token()
        self.read_only_token: str | None = None
        self.public_paths = {"/login", "/logout", *public_paths}
        self._sessions = sessions or SessionStore()
        self._websocket_sessions: dict[asyncio.Transport, Session] = {}
        hostname = socket.gethostname()
        self._allowed_hosts = {name.lower() for name in ("localhost", self.host, hostname, f"{hostname}.local", *hosts)}
        self._allowed_origins = {origin.lower().rstrip("/") for origin in origins}
        self._tls_context = create_server_tls_context(certificate, key) if certificate else None
        self._login_hint = login_hint
        self.app = web.Application(middlewares=[self._authorise_request], client_max_size=max_body_bytes)
        self.app.on_response_prepare.append(_add_security_headers)
        self.app.add_routes([web.post("/login", self._handle_login), web.post("/logout", self._handle_logout)])

    @property
    def origin(self) -> str:
        scheme = "https" if self._tls_context else "http"
        host = LOOPBACK_HOST if self.host in ("0.0.0.0", "::") else self.host
        return f"{scheme}://{format_address(host, self.port)}"

    @property
    def url(self) -> str:
        """The URL to show to the user. It contains the token, so do not log it."""
        return f"{self.origin}/?token={quote(self.token)}"

    @property
    def _cookie_name(self) -> str:
        return f"lipgate-{self.port}"  # browsers share cookies between the ports of a host

    @property
    def _tokens(self) -> dict[Role, str]:
        tokens: dict[Role, str] = {"operator": self.token}
        if self.read_only_token:
            tokens["read-only"] = self.read_only_token
        return tokens

    async def __aenter__(self) -> Self:
        self._runner = web.AppRunner(
            self.app, access_log=None, shutdown_timeout=SHUTDOWN_TIMEOUT_S, handler_cancellation=True
        )
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self.host, self.port, ssl_context=self._tls_context).start()
        except OSError as error:
            await self._runner.cleanup()
            raise create_listen_error("web page", self.host, self.port, error) from None
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _authorise_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_allowed_host(request.host):
            raise web.HTTPMisdirectedRequest(text="Unknown host name. Add it to `hosts` in the configuration.")
        if _is_cross_site(request) and request.headers.get("Origin", "").lower() not in self._allowed_origins:
            raise web.HTTPForbidden(text="Requests from other sites are refused.")
        is_page_request = request.method == "GET" and "text/html" in request.headers.get("Accept", "")
        query_role = self._get_token_role(request.query.get("token", ""))
        if query_role and is_page_request:
            # Remove the token from the address bar. Leading slashes would make the target another host.
            target = request.rel_url.without_query_params("token")
            return await self._sign_in(request, query_role, "/" + str(target).lstrip("/\\"))
        if request.path in self.public_paths:
            return await handler(request)
        scheme, _, bearer_token = request.headers.get("Authorization", "").partition(" ")
        if role := query_role or (self._get_token_role(bearer_token) if scheme == "Bearer" else None):
            return await self._dispatch_request(request, handler, role)
        if session := self._get_session(request):
            return await self._dispatch_request(request, handler, session.role, session)
        if is_page_request:
            return self._render_login_page()
        raise web.HTTPUnauthorized(text="Send Authorization: Bearer TOKEN.", headers={"WWW-Authenticate": "Bearer"})

    async def _dispatch_request(
        self, request: web.Request, handler: Handler, role: Role, session: Session | None = None
    ) -> web.StreamResponse:
        is_websocket = "websocket" in request.headers.get("Upgrade", "").lower()
        if role == "read-only" and (is_websocket or request.method not in READ_ONLY_METHODS):
            return web.json_response({"error": "this token is read-only"}, status=HTTPStatus.FORBIDDEN)
        request[ROLE_KEY] = role
        transport = request.transport
        if not (is_websocket and session and transport):
            return await handler(request)
        self._websocket_sessions[transport] = session
        try:
            return await handler(request)
        finally:
            del self._websocket_sessions[transport]

    def _is_allowed_host(self, host_header: str) -> bool:
        """Reject unknown names, which DNS rebinding could point at this server. An IP address cannot be rebound."""
        try:
            host, _ = parse_address(host_header.lower(), 0)
            if host not in self._allowed_hosts:
                ipaddress.ip_address(host)
        except ValueError:
            return False
        return True

    def _get_token_role(self, received_token: str) -> Role | None:
        return next((role for role, token in self._tokens.items() if is_equal_secret(received_token, token)), None)

    def _get_session(self, request: web.Request) -> Session | None:
        return self._sessions.verify_cookie(request.cookies.get(self._cookie_name, ""), self._tokens)

    async def _sign_in(self, request: web.Request, role: Role, location: str) -> web.Response:
        """Redirect to `location` with a session of `role`. A browser has one session, so a sign-out leaves it none."""
        response = web.Response(status=HTTPStatus.SEE_OTHER, headers={"Location": location})
        session = self._get_session(request)
        if session is None or session.role != role:
            await self._end_session(session)
            cookie = self._sessions.create_cookie(role, self._tokens[role])
            is_secure = bool(self._tls_context)
            response.set_cookie(self._cookie_name, cookie, httponly=True, samesite="Lax", secure=is_secure)
        return response

    async def _end_session(self, session: Session | None) -> None:
        if session is None:
            return
        await asyncio.to_thread(self._sessions.revoke_session, session)
        for transport, websocket_session in self._websocket_sessions.items():
            if websocket_session == session:
                transport.close()

    def _render_login_page(self, error_message: str = "") -> web.Response:
        nonce = generate_token()
        page = LOGIN_PAGE_TEMPLATE.format(nonce=nonce, hint=escape(self._login_hint), error_message=error_message)
        headers = {"Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; style-src 'nonce-{nonce}'"}
        return web.Response(status=HTTPStatus.UNAUTHORIZED, text=page, content_type="text/html", headers=headers)

    async def _handle_login(self, request: web.Request) -> web.Response:
        if request.content_length and request.content_length < MAX_LOGIN_BODY_BYTES:
            form = await request.post()
            if role := self._get_token_role(str(form.get("token", "")).strip()):
                return await self._sign_in(request, role, "/")
        return self._render_login_page("That is not the token.")

    async def _handle_logout(self, request: web.Request) -> web.Response:
        await self._end_session(self._get_session(request))
        response = web.Response(status=HTTPStatus.SEE_OTHER, headers={"Location": "/"})
        response.del_cookie(self._cookie_name)
        return response


def _is_cross_site(request: web.Request) -> bool:
    """Return whether another site caused the request, other than by a link that the user followed."""
    headers = request.headers
    if (origin := headers.get("Origin")) is not None:
        return origin.lower().partition("://")[2] != request.host.lower()
    is_navigation = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    return headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not is_navigation


async def _add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "lipgate"
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
