"""The embedded MQTT broker: a listener that authenticates each client before it passes the connection to amqtt."""

import asyncio
import logging
import math
import re
import secrets
import ssl
from contextlib import suppress
from typing import Self

from amqtt.adapters import BufferReader
from amqtt.errors import AMQTTError, CodecError, MQTTError, NoDataError
from amqtt.mqtt.connect import ConnectPacket

from lipgate_gateway.mqtt.amqtt_adapter import AccessControl, AclBroker, ClientConnection
from lipgate_gateway.settings import MQTT_PORT
from lipgate_service.addresses import create_listen_error, format_address, parse_address

CONNECT_PACKET_TIMEOUT_S = 10.0
SHUTDOWN_TIMEOUT_S = 2.0
LISTEN_BACKLOG_CONNECTIONS = 1024

_MQTT_3_1_1_LEVEL = b"\x04"
_CONNECT_HEADER = re.compile(rb"\x10[\x80-\xff]{0,3}[\x00-\x7f]\x00(?:\x04MQTT|\x06MQIsdp)(?P<level>.)", re.DOTALL)
_CONNACK_UNACCEPTABLE_VERSION = b"\x20\x02\x00\x01"
_CONNACK_NOT_AUTHORISED = b"\x20\x02\x00\x05"
_CLIENT_ERRORS = (OSError, EOFError, ValueError, AMQTTError, CodecError, MQTTError, NoDataError)

logger = logging.getLogger(__name__)


class EmbeddedBroker:
    """An async context manager that serves MQTT 3.1.1 at `url`. Without `access_control`, everything is allowed.

    Sessions are always clean: nothing is kept for a disconnected client.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        access_control: AccessControl | None = None,
        tls_context: ssl.SSLContext | None = None,
    ) -> None:
        self.host, self.port = parse_address(listen, MQTT_PORT)
        self._access_control = access_control
        self._tls_context = tls_context
        self._clients: dict[asyncio.Task[None], ClientConnection] = {}

    @property
    def url(self) -> str:
        """The URL for clients on this machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{'mqtts' if self._tls_context else 'mqtt'}://{format_address(host, self.port)}"

    async def __aenter__(self) -> Self:
        for logger_name in ("amqtt", "transitions"):
            logging.getLogger(logger_name).setLevel(logging.CRITICAL)  # they warn of every disconnection
        self._broker = AclBroker(self._access_control)
        await self._broker.start()
        try:
            self._server = await asyncio.start_server(
                self._serve_client, self.host, self.port, ssl=self._tls_context, backlog=LISTEN_BACKLOG_CONNECTIONS
            )
        except OSError as error:
            await self._broker.shutdown()
            raise create_listen_error("embedded broker", self.host, self.port, error) from None
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for client in self._clients.values():
            client.abort()
        if self._clients:
            await asyncio.wait(self._clients, timeout=SHUTDOWN_TIMEOUT_S)
        await self._broker.shutdown()

    def disconnect_revoked_clients(self) -> None:
        """Close the connections whose passwords are no longer valid."""
        if self._access_control:
            for client in self._clients.values():
                if client.credentials and not self._access_control.check_password(*client.credentials):
                    client.abort()

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        client = ClientConnection(reader, writer, self._broker)
        self._clients[task] = client
        try:
            with suppress(*_CLIENT_ERRORS):
                if await asyncio.wait_for(self._authenticate_client(client), CONNECT_PACKET_TIMEOUT_S):
                    await self._broker.external_connected(client, client, "default")
        finally:
            del self._clients[task]
            writer.close()
            self._broker.release_session(client.client_id)

    async def _authenticate_client(self, client: ClientConnection) -> bool:
        """Check the CONNECT packet and rewrite it for amqtt. Return whether the client is accepted.

        amqtt would close the session of a duplicate client ID before checking the password, and never checks a will.
        """
        packet = await client.read_packet()
        if not (header := _CONNECT_HEADER.match(packet)):
            return False
        if header["level"] != _MQTT_3_1_1_LEVEL:
            reason = (
                f"it uses protocol level {ord(header['level'])}, and the embedded broker only MQTT 3.1.1; for MQTT 5, "
                "which Home Assistant needs, set `mosquitto = true` under [broker] and run deploy/install.sh --gateway"
            )
            self._refuse_client(client, _CONNACK_UNACCEPTABLE_VERSION, reason)
            return False
        connect_packet = await ConnectPacket.from_stream(BufferReader(packet))
        username = connect_packet.username or ""
        password = connect_packet.password or ""
        will_topic = (connect_packet.will_topic or "") if connect_packet.will_flag else None
        if reason := self._get_denial_reason(username, password, will_topic):
            self._refuse_client(client, _CONNACK_NOT_AUTHORISED, reason)
            return False
        client_id = f"{username}/{connect_packet.client_id or secrets.token_hex(8)}"  # one namespace for each user
        await self._disconnect_duplicates(client_id)
        # The keep-alive is enforced here: amqtt never closes an idle connection, and abandons a read in mid-packet.
        client.idle_timeout_s = 2 * connect_packet.keep_alive or math.inf
        connect_packet.keep_alive = 0
        connect_packet.client_id = client_id
        connect_packet.clean_session_flag = True
        client.credentials = (username, password)
        client.client_id = client_id
        client.unread_bytes = connect_packet.to_bytes()
        return True

    def _get_denial_reason(self, username: str, password: str, will_topic: str | None) -> str:
        """Return "" if the client may connect. An unknown username is not quoted: it may be a misplaced password."""
        if self._access_control is None:
            return ""
        if not self._access_control.check_password(username, password):
            return "its username or password is wrong; a program without a key file needs a [[guest]] login"
        if will_topic is not None and not self._access_control.is_topic_allowed(username, will_topic, is_publish=True):
            return f"{username} may not write its will to {will_topic[:200]}; a guest needs it in `write`"
        return ""

    def _refuse_client(self, client: ClientConnection, connack_packet: bytes, reason: str) -> None:
        if self._broker.log_throttle.should_log(connack_packet.hex()):
            host, _ = client.get_peer_info() or ("an unknown address", 0)
            logger.warning("refused the MQTT client at %s: %s", host, reason)
        client.write(connack_packet)

    async def _disconnect_duplicates(self, client_id: str) -> None:
        duplicate_tasks = [task for task, client in self._clients.items() if client.client_id == client_id]
        for task in duplicate_tasks:
            self._clients[task].abort()
        if duplicate_tasks:
            await asyncio.wait(duplicate_tasks)
