"""Feeds the engine, and dispatches its output to the transport, the storage and the observers."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime

import msgspec

from lipgate_errors import InputError
from lipgate_gateway.comdet import DISTRUSTED_STATES, BaseStation, PresenceChanged, TrustStateChanged
from lipgate_gateway.core.engine import EngineOutput, GatewayEngine
from lipgate_gateway.core.events import AnnouncementEnded, GatewayEvent, HealthReceived, MessageDropped, ReadingReceived
from lipgate_gateway.core.rate_limits import RateLimits
from lipgate_gateway.core.receipts import ReadingOrder, ReceiptLedger
from lipgate_gateway.folder import Folder
from lipgate_gateway.integrations.third_party.formats import Uplink
from lipgate_gateway.integrations.third_party.monitor import ThirdPartyMonitor
from lipgate_gateway.mqtt.credential_files import CredentialFiles
from lipgate_gateway.runtime.audit_records import build_event_record, build_storage_record, build_verdict_record
from lipgate_gateway.runtime.device_state import THIRD_PARTY_SEPARATOR, DeviceStateCache
from lipgate_gateway.runtime.evidence import EvidenceIndex
from lipgate_gateway.runtime.interfaces import OutboundTransport, RuntimeObserver
from lipgate_gateway.runtime.persistence import PersistenceScheduler
from lipgate_gateway.settings import GatewaySettings
from lipgate_gateway.storage.async_writer import AsyncStoreWriter
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.database import GatewayDatabase
from lipgate_gateway.storage.receipt_journal import RECEIPTS_SECTION, ReceiptJournal
from lipgate_service.logging_setup import LogThrottle

RETURN_TIMEOUT_ROUNDS = 24  # after a restart, a device that was online and has not returned is reported offline
TIMESTAMP_RESOLUTION_S = 0.001

logger = logging.getLogger(__name__)


class GatewayRuntime:
    """A gateway's state. The service passes a `transport`; a command on a stopped gateway passes none.

    Create it while holding the directory's lock, use it on one event loop, and `close` it.
    """

    def __init__(
        self,
        directory: Folder,
        settings: GatewaySettings,
        clock: Callable[[], float] = time.monotonic,
        transport: OutboundTransport | None = None,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.clock = clock
        self.started_at = clock()
        self.observers: list[RuntimeObserver] = []
        self.reading_listeners: list[Callable[[ReadingReceived], None]] = []  # also get out-of-order readings
        self.counters: Counter[str] = Counter()  # the keys are served, in `status` and the metrics
        self.command_lock = asyncio.Lock()
        self.third_party = ThirdPartyMonitor()
        self._transport = transport
        self._log_throttle = LogThrottle(clock=clock)
        self._round_index = 1
        database = GatewayDatabase(directory.require_database(), settings.storage.max_mb)
        try:
            base_station = BaseStation(settings.comdet.round_seconds, self._format_local_time)
            limits = RateLimits(settings.limits.rate, settings.limits.burst)
            receipts = ReceiptLedger(has_storage=True)
            self.engine = GatewayEngine(database.load_devices(), base_station, limits=limits, receipts=receipts)
            self.registry = self.engine.registry
            self.credentials = CredentialFiles(directory, settings, self.registry, database.load_site_secret())
            quarantines = database.load_revocation_list().quarantines
            self.devices = DeviceStateCache(self.engine, self.third_party, clock)
            self.devices.restore_devices(database.load_baselines(), quarantines)
            self.evidence = EvidenceIndex(database, self.devices.list_distrusted_names())
            self.observers.append(self.evidence)
            self._stored_state = database.load_service_state()
            journal = self.restore_state(RECEIPTS_SECTION, lambda rows: ReceiptJournal(receipts, rows, self.registry))
            self.store_writer = AsyncStoreWriter(database, journal, self._record_storage_change)
        except BaseException:
            database.close()
            raise
        self.persistence = PersistenceScheduler(
            self.store_writer, self.devices, quarantines, settings.storage.flush_seconds, clock, self._report_record
        )

    @property
    def base_station(self) -> BaseStation:
        return self.engine.base_station

    @property
    def is_running(self) -> bool:
        """Whether this runtime belongs to the service, and not to a command on a stopped gateway."""
        return self._transport is not None

    def list_problems(self) -> list[str]:
        """Return the current errors of the storage, the transport and the observers. An empty list means healthy."""
        transport_problems = self._transport.list_problems() if self._transport else []
        observer_problems = [problem for observer in self.observers for problem in observer.list_problems()]
        return list(filter(None, [self.store_writer.error_message, *transport_problems, *observer_problems]))

    def restore_state[T](self, section: str, decode_rows: Callable[[dict[str, bytes]], T]) -> T:
        """Decode the rows that `section` of the service's state had at the start, once. Raises `InputError`."""
        try:
            return decode_rows(self._stored_state.pop(section, {}))
        except msgspec.DecodeError as error:
            raise InputError(f"the stored {section} are damaged ({error}); use `lipgate gateway restore`") from None

    def to_wall_time(self, clock_time: float) -> float:
        """Convert a value of `clock` to Unix time."""
        return time.time() - (self.clock() - clock_time)

    def receive_packets(self, packets: Iterable[bytes], route: object = None) -> None:
        now = self.clock()
        timestamp = _get_timestamp()
        receive_packet = self.engine.receive_packet
        for packet in packets:  # `apply_output`, inlined for speed
            events, replies = receive_packet(packet, now, route)
            if replies and self._transport:
                self._transport.send_packets(replies)
            for event in events:
                self._handle_event(event, timestamp)

    def receive_uplink(self, source_name: str, uplink: Uplink) -> None:
        """Handle a third-party device's message. If the monitor is full, evict a device or drop the message."""
        name = f"{source_name}{THIRD_PARTY_SEPARATOR}{uplink.device_id}"
        if name not in self.third_party and self.third_party.is_full:
            if (evicted_name := self.third_party.get_eviction_candidate()) is None:
                self.counters["stock_refused"] += 1
                if self._log_throttle.should_log("stock_refused:"):
                    logger.warning("%s is ignored: the limit of third-party devices is reached; remove some", name)
                return
            self.third_party.remove_node(evicted_name)
            self.forget_device(evicted_name)
        self.handle_events(self.third_party.receive_uplink(name, uplink, self.clock()))

    def apply_output(self, output: EngineOutput) -> None:
        """Send the packets, then handle the events, so that cutting a stream never waits for the disk."""
        events, packets = output
        if packets and self._transport:
            self._transport.send_packets(packets)
        self.handle_events(events)

    def handle_events(self, events: Iterable[GatewayEvent]) -> None:
        for event in events:
            self._handle_event(event, _get_timestamp())

    def poll(self) -> None:
        """Advance all timers. Call this every 50 ms."""
        now = self.clock()
        self.apply_output(self.engine.poll(now))
        if self.base_station.round_index != self._round_index:
            self._round_index = self.base_station.round_index
            self.handle_events(self.third_party.expire_silent_devices(now))
            self.persistence.schedule_periodic_baselines(self._round_index)
            if self._round_index > RETURN_TIMEOUT_ROUNDS:
                self.handle_events([PresenceChanged(name, False, now) for name in self.devices.awaited_names])
        self.persistence.poll(now)

    def notify_device_change(self, name: str) -> None:
        for observer in self.observers:
            observer.on_device_change(name)

    def forget_device(self, name: str) -> None:
        """Discard the state of a device that has been removed from the engine or the third-party monitor."""
        self.devices.forget_device(name)
        self.persistence.forget_device(name)
        self.notify_device_change(name)

    async def close(self) -> None:
        async with self.command_lock:
            await self.persistence.close()

    def _handle_event(self, event: GatewayEvent, timestamp: float) -> None:
        if isinstance(event, ReadingReceived):  # the hot path, so it is inline
            name = event.node
            self.counters["readings"] += 1
            for listener in self.reading_listeners:
                listener(event)
            if event.age_s:
                timestamp, is_out_of_order = self._date_delayed_reading(event, timestamp)
                if is_out_of_order:
                    self.store_writer.queue_reading(name, (timestamp, event.state, event.values, True))
                    return
            sample = (timestamp, event.state, event.values)
            self.store_writer.queue_reading(name, sample)
            self.devices.latest_samples[name] = sample
            self.devices.latest_reading_ids[name] = event.reading_id
            for observer in self.observers:
                observer.on_reading(name, sample)
        elif isinstance(event, TrustStateChanged):
            self._handle_trust_change(event, timestamp)
        elif isinstance(event, AnnouncementEnded):
            for observer in self.observers:
                observer.on_announcement_end(event)
        elif isinstance(event, HealthReceived):
            self.devices.latest_health[event.appliance] = (timestamp, event.metrics)
        elif isinstance(event, PresenceChanged):
            self._handle_presence_change(event, timestamp)
        elif not isinstance(event, MessageDropped) or self._log_throttle.should_log(event.node):
            self.persistence.add_routine_record(build_event_record(event, timestamp))

    def _date_delayed_reading(self, reading: ReadingReceived, received_at: float) -> tuple[float, bool]:
        """Return its timestamp, and whether it precedes the node's latest reading. The two results agree."""
        measured_at = round(received_at - reading.age_s, 3)
        if (latest_sample := self.devices.latest_samples.get(reading.node)) is None:
            return measured_at, False
        latest = ReadingOrder(latest_sample[0], self.devices.latest_reading_ids.get(reading.node, 0))
        if ReadingOrder(measured_at, reading.reading_id).precedes(latest):
            return min(measured_at, latest.measured_at - TIMESTAMP_RESOLUTION_S), True
        return max(measured_at, latest.measured_at), False

    def _handle_trust_change(self, change: TrustStateChanged, timestamp: float) -> None:
        evidence = None
        if change.state in DISTRUSTED_STATES:
            evidence = self.devices.get_trust_source(change.node).get_details(change.node)
        self.persistence.add_verdict(change, build_verdict_record(change, timestamp, evidence))

    def _handle_presence_change(self, change: PresenceChanged, timestamp: float) -> None:
        """Record an outage and its end, but not a device's first arrival or a voice service's connections."""
        name = change.node
        devices = self.devices
        if name not in self.registry and name not in self.third_party:
            return
        self.notify_device_change(name)
        if devices.is_voice(name):
            return
        if not change.online or name in devices.reported_offline_names:
            self.persistence.add_routine_record(build_event_record(change, timestamp))
        is_already_stored = change.online and name in devices.awaited_names
        if not is_already_stored:
            self.persistence.mark_baseline_dirty(name)
        devices.awaited_names.discard(name)
        if change.online:
            devices.reported_offline_names.discard(name)
        else:
            devices.reported_offline_names.add(name)

    def _record_storage_change(self, error_message: str) -> None:
        self.persistence.add_routine_record(build_storage_record(error_message, time.time()))

    def _report_record(self, record: AuditRecord) -> None:
        self.counters[f"speech_{record.event}" if record.kind == "speech" else record.kind] += 1
        logger.log(self._choose_log_level(record), "%s", record.summary)
        if record.kind == "verdict":
            self.notify_device_change(record.subject)
        for observer in self.observers:
            observer.on_audit_record(record)

    def _choose_log_level(self, record: AuditRecord) -> int:
        if record.kind == "notice":  # first, because an appliance chooses the `event` of its notices
            return logging.DEBUG
        if record.event in (*DISTRUSTED_STATES, "full") or (record.kind == "alarm" and record.event != "played"):
            return logging.WARNING
        if record.kind in ("intruder", "forgery", "limit"):
            # The colon keeps this throttle key distinct from device names.
            return logging.WARNING if self._log_throttle.should_log(f"{record.kind}:") else logging.DEBUG
        return logging.INFO

    def _format_local_time(self, clock_time: float) -> str:
        """Include the UTC offset, by which the dashboard converts the time to its viewer's zone."""
        return datetime.fromtimestamp(self.to_wall_time(clock_time)).astimezone().isoformat(" ", "seconds")


def _get_timestamp() -> float:
    """Return Unix time in seconds, rounded to milliseconds to keep stored readings short."""
    return round(time.time(), 3)
