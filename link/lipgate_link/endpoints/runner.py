"""Runs a sender or node endpoint on a real transport and the system clock."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Protocol

from lipgate_link.endpoints.sender import SenderEndpoint, SenderEvent

POLL_INTERVAL_S = 0.05


class PacketTransport(Protocol):
    connected: threading.Event
    error_message: str  # why it is not connected

    def start(self) -> None: ...
    def send(self, packet: bytes) -> bool: ...
    def close(self) -> None: ...


class EndpointRunner:
    """Polls `endpoint` on a background thread, and exchanges its packets with `create_transport(on_packet)`.

    `on_events(events, now)` is called after each packet and each poll, and `on_sent(packet)` after each transmission.
    Both run with the endpoint locked. Timeouts are in seconds.
    """

    def __init__(
        self,
        endpoint: SenderEndpoint,
        create_transport: Callable[[Callable[[bytes], object]], PacketTransport],
        on_events: Callable[[list[SenderEvent], float], object] = lambda _events, _now: None,
        on_sent: Callable[[bytes], object] = lambda _packet: None,
    ) -> None:
        self.transport = create_transport(self._handle_packet)
        self.closed = threading.Event()
        self._endpoint = endpoint
        self._on_events = on_events
        self._on_sent = on_sent
        self._state_changed = threading.Condition()
        self._poll_thread = threading.Thread(target=self._run_poll_loop, name="lipgate link", daemon=True)

    @property
    def is_running(self) -> bool:
        return self._poll_thread.is_alive()

    def start(self) -> None:
        self.transport.start()
        self._poll_thread.start()

    @contextmanager
    def lock_endpoint(self) -> Generator[float]:
        """Hold this for every call on the endpoint. Yields the current time, and transmits queued packets on exit."""
        with self._state_changed:
            try:
                yield time.monotonic()
            finally:
                for packet in self._endpoint.outgoing():
                    self.transport.send(packet)
                    self._on_sent(packet)
                self._state_changed.notify_all()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Return whether `condition` became true before `timeout` expired or the runner was closed."""
        with self._state_changed:
            self._state_changed.wait_for(lambda: condition() or self.closed.is_set(), timeout)
            return bool(condition())

    def wait_until_joined(self, timeout: float) -> None:
        """Raises `ConnectionError` if the transport is down, and `TimeoutError` if the gateway does not answer."""
        if self.closed.is_set():
            raise ValueError("this connection has been closed")
        if self.wait_until(lambda: self._endpoint.is_joined(time.monotonic()), timeout):
            return
        if not self.transport.connected.is_set():
            raise ConnectionError(self.transport.error_message)
        name = self._endpoint.channel.device_name
        raise TimeoutError(f"the gateway does not answer; check that it runs, and that this is {name}'s current key")

    def confirm_delivery(self, timeout: float) -> bool:
        """Return whether the gateway answers a ping, which follows all earlier packets."""
        channel = self._endpoint.channel
        with self.lock_endpoint() as now:
            initial_pong_count = channel.pong_count
            channel.send_ping(now)
        return self.wait_until(lambda: channel.pong_count > initial_pong_count, timeout)

    def close(self) -> None:
        with self.lock_endpoint():
            self.closed.set()
            self._endpoint.channel.close_session()
        self.transport.close()

    def _handle_packet(self, packet: bytes) -> None:
        with self.lock_endpoint() as now:
            self._on_events(self._endpoint.receive(packet, now), now)

    def _run_poll_loop(self) -> None:
        while True:
            with self.lock_endpoint() as now:
                if self.closed.is_set():
                    return
                is_connected = self.transport.connected.is_set()
                self._on_events(self._endpoint.poll(now), now)
                if not is_connected:
                    self._endpoint.channel.handle_disconnect(now)
            # While disconnected, wake up on connection so that the hello is sent without delay.
            wakeup_event = self.closed if is_connected else self.transport.connected
            wakeup_event.wait(POLL_INTERVAL_S)
