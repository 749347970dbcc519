"""The gateway service: a runtime with its broker, transports, integrations, control socket and web server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, override

from lipgate_gateway.api import control_socket, operations
from lipgate_gateway.folder import DirectoryLockedError, Folder
from lipgate_gateway.integrations.alert_queue import ALERTS_SECTION, decode_alerts
from lipgate_gateway.integrations.announcements import AudioLoader, RuleAnnouncer
from lipgate_gateway.mqtt.packet_router import PacketRouter
from lipgate_gateway.mqtt.transports import TransportManager
from lipgate_gateway.runtime import GatewayRuntime, RuntimeObserver
from lipgate_gateway.settings import DASHBOARD_PORT, GatewaySettings
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_service.addresses import create_server_tls_context, format_address, parse_address
from lipgate_service.config import load_settings
from lipgate_service.systemd import SystemdWatchdog

if TYPE_CHECKING:
    from lipgate_gateway.mqtt.embedded_broker import EmbeddedBroker
    from lipgate_service.web_server import WebServer

POLL_INTERVAL_S = 0.05
LOCK_RETRY_INTERVAL_S = 0.1
EMBEDDED_CONNECT_TIMEOUT_S = 30
MAX_CONTROL_REQUEST_BYTES = 64 << 20


class Daemon:
    """An async context manager that runs the gateway in `directory`, which `setup.create` made.

    `settings` replace the directory's settings file. `read_audio` loads the recordings of announcement rules.
    Entering raises `DirectoryLockedError` if a gateway is already running there.
    """

    runtime: GatewayRuntime
    transports: TransportManager
    poll_task: asyncio.Task[None]  # finishes only with an exception

    def __init__(
        self,
        directory: Folder | str | Path,
        settings: GatewaySettings | None = None,
        *,
        read_audio: AudioLoader | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not isinstance(directory, Folder):
            directory = Folder(directory)
        self.directory = directory.require_initialised()
        self.settings = settings or load_settings(directory.settings_path, GatewaySettings)
        self.web_server: WebServer | None = None
        self._read_audio = read_audio
        self._clock = clock
        self._poll_callbacks: list[Callable[[], None]] = [SystemdWatchdog().send_keepalive]

    async def call(self, operation: str, /, **arguments: Any) -> Any:
        """Execute an operation of the JSON API, and return its reply.

        Raise `InputError` for an invalid request, and `ResourceError` if storage fails.
        """
        return await operations.execute_operation(self.runtime, operation, arguments)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._acquire_lock(stack)
            router = PacketRouter(self.settings.prefix)
            self.runtime = GatewayRuntime(self.directory, self.settings, self._clock, router)
            stack.push_async_callback(self.runtime.close)
            announcer = RuleAnnouncer(self.runtime, self._read_audio)
            stack.callback(announcer.close)
            self.runtime.observers.append(announcer)
            with suppress(OSError):  # a full disk must not prevent the start; the runtime reports it
                self.runtime.credentials.write_mosquitto_files()
            broker_urls = self.settings.broker.urls or (self.runtime.credentials.local_broker_url,)
            if self.settings.broker.is_embedded:
                broker_urls = (await self._start_embedded_broker(stack),)
            self.runtime.credentials.write_pending_files()
            self.transports = await stack.enter_async_context(TransportManager(self.runtime, router, broker_urls))
            await self._start_outputs(stack)
            self._poll_callbacks += [announcer.poll, self.runtime.poll, self.transports.poll]
            self.poll_task = asyncio.create_task(self._poll_forever())
            stack.callback(self.poll_task.cancel)
            if self.settings.web.enabled:
                self.web_server = await stack.enter_async_context(self._create_web_server())
            if self.settings.broker.is_embedded:
                await asyncio.to_thread(self.transports.wait_until_connected, EMBEDDED_CONNECT_TIMEOUT_S)
            await self._start_control_server(stack)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def _acquire_lock(self, stack: AsyncExitStack) -> None:
        """Wait while a command holds the lock, but fail at once if another service does."""
        deadline = time.monotonic() + control_socket.LOCK_TIMEOUT_S
        while True:
            try:
                return stack.enter_context(self.directory.hold_lock())
            except DirectoryLockedError:
                if connection := control_socket.connect_to_service(self.directory):
                    connection.close()
                    raise
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(LOCK_RETRY_INTERVAL_S)

    async def _poll_forever(self) -> None:
        while True:
            for callback in self._poll_callbacks:
                callback()
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _start_embedded_broker(self, stack: AsyncExitStack) -> str:
        """Start the broker and return its URL."""
        from lipgate_gateway.mqtt.embedded_broker import EmbeddedBroker

        credentials = self.runtime.credentials
        tls_context = None
        if self.settings.broker.tls:
            directory = self.directory
            tls_context = create_server_tls_context(directory.server_certificate_path, directory.server_key_path)
        listen = format_address(credentials.listen_host, credentials.broker_port)
        broker = await stack.enter_async_context(EmbeddedBroker(listen, credentials.acl, tls_context))
        credentials.broker_port = broker.port  # the configured port may be 0
        self.runtime.observers.append(_ConnectionRevoker(broker))
        return broker.url

    async def _start_outputs(self, stack: AsyncExitStack) -> None:
        queued_alerts = self.runtime.restore_state(ALERTS_SECTION, decode_alerts)
        for key in queued_alerts:  # each webhook stores its own again, in the same transaction
            self.runtime.store_writer.queue_state(ALERTS_SECTION, key, None)
        if self.settings.webhooks:
            from lipgate_gateway.integrations.webhook import WebhookSender

            senders = [WebhookSender(self.runtime, webhook, queued_alerts) for webhook in self.settings.webhooks]
            for sender in senders:
                self.runtime.observers.append(await stack.enter_async_context(sender))
        if self.settings.outputs.mqtt or self.settings.outputs.home_assistant:
            from lipgate_gateway.integrations.mqtt_publisher import MqttPublisher

            publisher = MqttPublisher(self.runtime, self.transports)
            stack.callback(publisher.publish_offline)
            self.runtime.observers.append(publisher)
            await publisher.start()
            self._poll_callbacks.append(publisher.poll)

    def _create_web_server(self) -> WebServer:
        from aiohttp import web
        from aiohttp.typedefs import Handler

        from lipgate_gateway.dashboard import mount_dashboard
        from lipgate_gateway.setup import load_token, read_token
        from lipgate_service.web_server import WebServer
        from lipgate_service.web_sessions import SessionStore

        @web.middleware
        async def reload_token(request: web.Request, handler: Handler) -> web.StreamResponse:
            """Apply `lipgate gateway token` from the next request on. An invalid file locks no operator out."""
            with suppress(OSError, ValueError):
                server.token = read_token(self.directory)
            server.read_only_token = None
            with suppress(OSError, ValueError):
                server.read_only_token = read_token(self.directory, read_only=True)
            return await handler(request)

        settings = self.settings.web
        certificate_path = settings.certificate
        key_path = settings.key if certificate_path else None
        if settings.tls and not certificate_path:
            certificate_path = self.directory.server_certificate_path
            key_path = self.directory.server_key_path
        server = WebServer(
            format_address(*parse_address(settings.listen, DASHBOARD_PORT)),
            load_token(self.directory),
            hosts=[*settings.hosts, *self.settings.broker.addresses],
            certificate=certificate_path,
            key=key_path,
            sessions=SessionStore(self.directory.sessions_path),
            login_hint="`lipgate gateway token` prints it.",
        )
        server.app.middlewares.insert(0, reload_token)  # before the server's authentication
        mount_dashboard(server, self.runtime)
        return server

    async def _start_control_server(self, stack: AsyncExitStack) -> None:
        async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(ValueError, OSError):  # the request is over the limit, or the client has gone
                if (request := await reader.readline()).endswith(b"\n"):
                    writer.write(await operations.handle_control_request(self.runtime, request))
                    await writer.drain()
            writer.close()

        socket_path = self.directory.socket_path
        socket_path.unlink(missing_ok=True)
        address = stack.enter_context(control_socket.shorten_socket_path(socket_path))
        server = await asyncio.start_unix_server(
            handle_connection, address, limit=MAX_CONTROL_REQUEST_BYTES, start_serving=False
        )
        stack.callback(socket_path.unlink, missing_ok=True)
        stack.callback(server.close)
        socket_path.chmod(0o600)
        await server.start_serving()


class _ConnectionRevoker(RuntimeObserver):
    """Closes the broker connections of a key that was removed or rotated."""

    def __init__(self, broker: EmbeddedBroker) -> None:
        self._broker = broker

    @override
    def on_audit_record(self, record: AuditRecord) -> None:
        if record.kind == "action" and record.event in ("remove", "rotate"):
            # Deferred, because a command updates the registry only after its record is stored and reported.
            asyncio.get_running_loop().call_soon(self._broker.disconnect_revoked_clients)
