"""The gateway's logic, free of I/O: packets and time go in; events and packets come out."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from lipgate_gateway.comdet import AuthenticatedMessage, BaseStation, PresenceChanged
from lipgate_gateway.core.audio_gate import AudioGate
from lipgate_gateway.core.events import (
    CodedReason,
    GatewayEvent,
    HealthReceived,
    MessageDropped,
    NoticeReceived,
    ReadingReceived,
    StreamEnded,
)
from lipgate_gateway.core.rate_limits import RateLimits, TokenBucket
from lipgate_gateway.core.receipts import ReceiptLedger
from lipgate_gateway.core.registry import GATEWAY_NAME, DeviceRecord, DeviceRegistry
from lipgate_gateway.core.sessions import (
    LOG_EVENT_BURST,
    LOG_EVENTS_PER_S,
    OutboundPacket,
    PeerSession,
    PeerState,
    SessionTable,
)
from lipgate_gateway.core.streams import Announcement
from lipgate_link.protocol import messages
from lipgate_link.protocol.clock import TICKS_PER_SECOND, to_tick
from lipgate_link.protocol.codec import decode_message, validate_message
from lipgate_link.protocol.errors import AuthenticationError, MalformedPacketError, PacketError, UnknownSessionError
from lipgate_link.protocol.header import (
    KIND_OFFSET,
    PacketKind,
    compute_packet_digest,
    get_session_address,
    parse_header,
)
from lipgate_link.protocol.reasons import ReasonCode

OLD_SESSION_GRACE_S = 5.0  # after a join, packets of the previous session raise no alarm
RESTART_GRACE_S = 60.0  # after the gateway starts, a node, which pings rarely, may still use its old session

# Plain integers, because an enum lookup for every packet is measurably slower.
_JOIN = int(PacketKind.JOIN)
_READING = int(PacketKind.READING)
_NODE_DATA_KINDS = frozenset({PacketKind.READING, PacketKind.BEACON})
_SPEECH_KINDS = frozenset(
    {
        PacketKind.AUDIO,
        PacketKind.LEASE_RENEWAL,
        PacketKind.CUT,
        PacketKind.PROGRESS,
        PacketKind.OUTCOME,
        PacketKind.MICROPHONE,
    }
)

type EngineOutput = tuple[list[GatewayEvent], list[OutboundPacket]]
type _MessageHandlers = dict[int, Callable[[PeerSession, Any, float], None]]  # by packet kind


class GatewayEngine:
    """Authenticates packets, and dispatches them to ComDet and the audio gate. Not thread-safe.

    Each method that changes state returns `(events, packets)`. Send the packets at once, and store a change of trust
    before reporting it. Call `poll` every 50 ms. `now` is in seconds, on a monotonic clock.
    """

    def __init__(
        self,
        devices: Iterable[DeviceRecord] = (),
        base_station: BaseStation | None = None,
        *,
        limits: RateLimits | None = None,
        receipts: ReceiptLedger | None = None,
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.registry = DeviceRegistry()
        self.base_station = base_station or BaseStation()
        self.receipts = receipts or ReceiptLedger()
        self.refused_packet_count = 0  # not authentic
        self.dropped_message_count = 0  # authentic, but invalid or over the rate limit
        self._events: list[GatewayEvent] = []
        self._session_table = SessionTable(limits or RateLimits(), random_bytes)
        self._find_session = self._session_table.sessions_by_address.get
        self._audio_gate = AudioGate(
            self.registry, self._session_table, self.get_denial, self.get_alarm_denial, self._events, random_bytes
        )
        self._handlers_by_device_kind = self._build_handler_tables()
        self._connected_names: set[str] = set()  # of appliances and voice services
        self._first_poll_at = float("inf")
        self._unknown_device_bucket = TokenBucket(LOG_EVENTS_PER_S, LOG_EVENT_BURST)
        for device in devices:
            self.enrol_device(device)

    def receive_packet(self, packet: bytes, now: float, route: object = None) -> EngineOutput:
        """Handle untrusted bytes from any transport. `route` only selects where replies go, and confers no trust."""
        # A session is found by the header's raw address. The header is then authenticated, so it needs no parsing.
        session = self._find_session(get_session_address(packet))
        if session is None or (kind := packet[KIND_OFFSET]) == _JOIN:
            self._handle_sessionless_packet(packet, now, route)
            return self._take_output()
        peer = session.peer
        try:
            payload = session.cipher.decrypt_packet(packet)
        except PacketError as error:
            self._refuse_packet(peer, kind, error, now)
            return self._take_output()
        session.last_received_at = now
        session.route = route
        device = peer.device
        is_speech = kind in _SPEECH_KINDS and (device.grants or device.kind == "appliance")
        bucket = peer.speech_bucket if is_speech else peer.message_bucket
        if not bucket.try_consume(now):
            self._drop_message(peer, "it sends faster than its rate limit", now)
            return self._take_output()
        try:
            message = decode_message(kind, payload, session.has_receipts)
        except MalformedPacketError as error:
            self._drop_message(peer, str(error), now)
            return self._take_output()
        if device.kind == "node" and kind in _NODE_DATA_KINDS:
            # The hot path, and the only one that needs the raw packet, so it bypasses the handler tables.
            name = session.device_name
            values = None
            if kind == _READING:
                if message.age_ms is not None:
                    return self._handle_resent_reading(session, message, packet, now), []
                values = message.values
            authenticated = AuthenticatedMessage(
                compute_packet_digest(packet),
                session.welcomed_at,
                session.cipher.received_counter,
                message.sequence_number,
                message.uptime,
                values,
                session.join_uptime,
            )
            self.base_station.receive_message(name, now, authenticated)
            if values is None:
                return [], []
            reading_id = message.reading_id
            if (reading_id and not self.receipts.record_reading(name, reading_id)) or not values:
                return [], []
            age_s = session.estimate_age(message.uptime, now)
            return [ReadingReceived(name, self.base_station.get_state(name), values, age_s, reading_id)], []
        if handler := self._handlers_by_device_kind[device.kind].get(kind):
            handler(session, message, now)
        else:
            reason = f"a {PacketKind(kind).name.lower()} message is not for its kind of device"
            self._drop_message(peer, reason, now)
        return self._take_output()

    def poll(self, now: float) -> EngineOutput:
        self._first_poll_at = min(self._first_poll_at, now)
        comdet_events = self.base_station.poll_events(now)
        self._apply_trust_events(event for event in comdet_events if not self._is_session_presence(event))
        self._audio_gate.poll(now)
        for name in [name for name in self._connected_names if not self.is_connected(name, now)]:
            self._connected_names.remove(name)
            self._events.append(PresenceChanged(name, False, now))
        return self._take_output()

    def get_denial(self, name: str) -> CodedReason | None:
        """Return why the device may not speak (for an appliance: play), or None if it may."""
        device = self.registry.get(name)
        if device is None:
            return CodedReason(ReasonCode.NOT_ENROLLED, f"{name} is not enrolled")
        if (state := self.base_station.get_state(name)) != "trusted":
            return CodedReason(state, f"{name} is {state}")  # these states are also values of `ReasonCode`
        is_node = device.kind == "node"
        if is_node and not self.base_station.is_online(name):
            return CodedReason(ReasonCode.OFFLINE, f"{name} is offline: it has sent no recent reading or beacon")
        if not self.base_station.is_timely(name):
            return CodedReason(ReasonCode.LATE_MESSAGES, f"{name}'s messages arrive too late to evaluate")
        if device.kind == "appliance" or device.unwitnessed or (is_node and self.base_station.is_witnessed(name)):
            return None
        text = f"{name} has under three witnesses, and is not enrolled as unwitnessed"
        return CodedReason(ReasonCode.UNWITNESSED, text)

    def get_alarm_denial(self, name: str, requires_trust: bool) -> CodedReason | None:
        """Return why the node's readings may not trigger a rule, or None. Ambiguous evidence does not prevent that."""
        if (requires_trust or name not in self.registry) and (denial := self.get_denial(name)):
            return denial
        if not self.base_station.has_conclusive_evidence(name):
            return None
        if self.base_station.get_state(name) == "quarantined":
            return self.get_denial(name)
        return CodedReason(ReasonCode.SUSPECT, f"there is conclusive evidence against {name}")

    def get_target_refusal(self, target: str, now: float) -> CodedReason | None:
        """Return why no appliance of `target` can play an announcement now, or None."""
        return self._audio_gate.get_target_refusal(target, now)

    def get_denial_reason(self, name: str) -> str | None:
        """Return the text of `get_denial`."""
        denial = self.get_denial(name)
        return denial.text if denial else None

    def is_connected(self, name: str, now: float) -> bool:
        """Return whether an appliance or voice service has an active session."""
        return bool(self._session_table.get_active_sessions(name, now))

    def enrol_device(self, device: DeviceRecord) -> EngineOutput:
        """Add or update a device. A new key closes its sessions, but does not end a quarantine."""
        name = device.name
        previous = self.registry.get(name)
        self.registry.validate_device(device)
        self.base_station.enrol_node(name, has_radio=device.kind == "node", position=device.position, room=device.room)
        self.registry.put_device(device)
        if previous and previous.key != device.key:
            reason = CodedReason(ReasonCode.KEY_ROTATED, f"{name} was given a new key")
            self._audio_gate.cut_device_streams(name, reason)
        self._session_table.put_peer(device)
        self._audio_gate.cut_unauthorised_streams()
        return self._take_output()

    def remove_device(self, name: str) -> EngineOutput:
        self.registry.remove_device(name)
        self._audio_gate.cut_device_streams(name, CodedReason(ReasonCode.REMOVED, f"{name} was removed"))
        self._session_table.remove_peer(name)
        self.base_station.remove_node(name)
        self.receipts.forget_node(name)
        self._connected_names.discard(name)
        return self._take_output()

    def quarantine_device(self, name: str, now: float, reason: str = "by an operator") -> EngineOutput:
        self._apply_trust_events(self.base_station.quarantine_node(self.registry[name].name, now, reason))
        return self._take_output()

    def release_device(self, name: str, now: float) -> EngineOutput:
        self._apply_trust_events(self.base_station.release_node(self.registry[name].name, now))
        return self._take_output()

    def mark_moved(self, name: str, now: float) -> EngineOutput:
        """Relearn a node that the operator moved. Call `enrol_device` with its new position first."""
        self._apply_trust_events(self.base_station.relocate_node(name, now, self.registry[name].position))
        return self._take_output()

    def play_announcement(
        self,
        target: str,
        pcm: bytes,
        sample_rate: int,
        now: float,
        *,
        source: str = GATEWAY_NAME,
        priority: str = "normal",
        caption: str = "",
        expression: str = "",
        expiry: float = messages.DEFAULT_EXPIRY_S,
        announcement: Announcement | None = None,
    ) -> EngineOutput:
        """Play mono 16-bit audio on an appliance or group.

        A node named as `source` must pass `get_denial` throughout, or `get_alarm_denial` for a rule's `announcement`.
        """
        priority_level = messages.get_priority_level(priority)
        start = messages.StreamStart(0, 0, target, sample_rate, priority_level, caption, expression, expiry)
        whole_samples = pcm[: len(pcm) - len(pcm) % messages.BYTES_PER_SAMPLE]
        self._audio_gate.play_announcement(source, validate_message(start), whole_samples, now, announcement)
        return self._take_output()

    def _build_handler_tables(self) -> dict[str, _MessageHandlers]:
        gate = self._audio_gate
        common: _MessageHandlers = {PacketKind.PING: self._handle_ping, PacketKind.BYE: self._handle_bye}
        sender: _MessageHandlers = {
            PacketKind.START: gate.handle_start,
            PacketKind.AUDIO: gate.handle_audio,
            PacketKind.LEASE_RENEWAL: gate.handle_lease_renewal,
            PacketKind.CUT: gate.handle_cut,
            PacketKind.FACE_STATE: gate.handle_face_state,
        }
        witness: _MessageHandlers = {
            PacketKind.REPORT: self._handle_report,
            PacketKind.OBSERVATIONS: self._handle_observations,
        }
        appliance: _MessageHandlers = {
            PacketKind.PROGRESS: gate.handle_progress,
            PacketKind.OUTCOME: gate.handle_outcome,
            PacketKind.MICROPHONE: gate.handle_microphone_chunk,
            PacketKind.HEALTH: self._handle_health,
            PacketKind.NOTICE: self._handle_notice,
        }
        return {"voice": common | sender, "node": common | sender | witness, "appliance": common | appliance}

    def _take_output(self) -> EngineOutput:
        output = (self._events.copy(), self._session_table.outbox.copy())
        self._events.clear()
        self._session_table.outbox.clear()
        return output

    def _apply_trust_events(self, events: Iterable[GatewayEvent]) -> None:
        self._events.extend(events)
        if self._events:
            self._audio_gate.cut_unauthorised_streams()

    def _is_session_presence(self, event: GatewayEvent) -> bool:
        """Match ComDet's presence events for appliances and voice services, which their sessions detect sooner."""
        device = self.registry.get(event.node) if isinstance(event, PresenceChanged) else None
        return device is not None and device.kind != "node"

    def _handle_sessionless_packet(self, packet: bytes, now: float, route: object) -> None:
        try:
            header = parse_header(packet)
        except MalformedPacketError:
            self.refused_packet_count += 1
            return
        peer = self._session_table.peers.get(header.device_name)
        if peer is None:
            self.refused_packet_count += 1
            if self._unknown_device_bucket.try_consume(now):
                error = AuthenticationError("forged: no such device is enrolled")
                self._report_intruder(header.device_name, header.kind, error)
            return
        try:
            if header.kind == PacketKind.HELLO:
                self._session_table.handle_hello(peer, header, packet, now, route)
            elif header.kind == PacketKind.JOIN:
                if session := self._session_table.handle_join(peer, header, packet, now, route):
                    self._record_activity(session, now)
            else:
                self._session_table.send_reset(peer, packet, now, route)
                self._refuse_unknown_session(peer, header.kind, now)
        except PacketError as packet_error:
            self._refuse_packet(peer, header.kind, packet_error, now)

    def _refuse_unknown_session(self, peer: PeerState, kind: int, now: float) -> None:
        """Raise an alarm unless a gateway restart or a recent join explains the packet."""
        is_start = kind == PacketKind.START
        may_predate_restart = (
            not peer.sessions and peer.joined_at < self._first_poll_at and now - self._first_poll_at < RESTART_GRACE_S
        )
        has_settled_session = peer.sessions and now - peer.joined_at > OLD_SESSION_GRACE_S
        if has_settled_session or (is_start and not may_predate_restart):
            self._refuse_packet(peer, kind, UnknownSessionError("replayed or forged: not of a live session"), now)
            return
        self.refused_packet_count += 1
        if is_start and peer.forged_start_bucket.try_consume(now):
            error = UnknownSessionError("replayed, or encrypted before the gateway restarted")
            self._record_unauthenticated_stream(peer.device.name, error)

    def _refuse_packet(self, peer: PeerState, kind: int, error: PacketError, now: float) -> None:
        self.refused_packet_count += 1
        bucket = peer.forged_start_bucket if kind == PacketKind.START else peer.alarm_bucket
        if bucket.try_consume(now):
            self._report_intruder(peer.device.name, kind, error)

    def _report_intruder(self, claimed_name: str, kind: int, error: PacketError) -> None:
        self.base_station.report_intruder(claimed_name, str(error))
        if kind == PacketKind.START:
            self._record_unauthenticated_stream(claimed_name, error)

    def _record_unauthenticated_stream(self, claimed_name: str, error: PacketError) -> None:
        self._events.append(
            StreamEnded(claimed_name, "", "refused", str(error), is_authentic=False, reason_code=error.reason_code)
        )

    def _drop_message(self, peer: PeerState, reason: str, now: float) -> None:
        self.dropped_message_count += 1
        if peer.drop_event_bucket.try_consume(now):
            self._events.append(MessageDropped(peer.device.name, reason[: messages.MAX_REASON_CHARS]))

    def _record_activity(self, session: PeerSession, now: float) -> None:
        """Mark an appliance or voice service as online. A node's presence follows its readings and beacons."""
        if session.peer.device.kind == "node":
            return
        self.base_station.record_activity(session.device_name, now)
        if session.device_name not in self._connected_names:
            self._connected_names.add(session.device_name)
            self._events.append(PresenceChanged(session.device_name, True, now))

    def _handle_resent_reading(
        self, session: PeerSession, reading: messages.SensorReading, packet: bytes, now: float
    ) -> list[GatewayEvent]:
        name = session.device_name
        reading_id = reading.reading_id
        self.base_station.receive_resent_reading(name, now, compute_packet_digest(packet))
        if not reading_id or not self.receipts.record_reading(name, reading_id) or not reading.values:
            return []
        age_s = session.estimate_age(reading.uptime, now) + (reading.age_ms or 0) / TICKS_PER_SECOND
        return [ReadingReceived(name, self.base_station.get_state(name), reading.values, age_s, reading_id)]

    def _handle_ping(self, session: PeerSession, ping: messages.Ping, now: float) -> None:
        if not session.synchronise_clock(ping, now):
            self._session_table.close_session(session)  # the device's next packet gets a reset, and it joins again
            return
        session.is_listening = ping.is_listening
        if ping.echo:
            uptime = ping.tick / TICKS_PER_SECOND
            min_time = ping.echo / TICKS_PER_SECOND
            self.base_station.synchronise_clock(session.device_name, session.welcomed_at, uptime, min_time)
        if ping.first_ids and session.has_receipts:
            windows = tuple([self.receipts.build_window(session.device_name, first_id) for first_id in ping.first_ids])
            session.send_message(messages.Receipt(to_tick(now), windows))
            if ping.requests_commit and any(received != stored for _, received, stored in windows):
                self.receipts.is_commit_requested = True
        else:
            session.send_message(messages.Pong(to_tick(now)))
        self._record_activity(session, now)

    def _handle_bye(self, session: PeerSession, _bye: messages.Bye, _now: float) -> None:
        self._session_table.close_session(session)

    def _handle_report(self, session: PeerSession, report: messages.WitnessReport, _now: float) -> None:
        self.base_station.receive_report(session.device_name, report.entries)

    def _handle_observations(self, session: PeerSession, message: messages.PacketObservations, _now: float) -> None:
        self.base_station.receive_overheard_packets(session.device_name, message.observations)

    def _handle_health(self, session: PeerSession, health: messages.ApplianceHealth, _now: float) -> None:
        self._events.append(HealthReceived(session.device_name, health.attributes))

    def _handle_notice(self, session: PeerSession, notice: messages.ApplianceNotice, _now: float) -> None:
        self._events.append(NoticeReceived(session.device_name, notice.event, notice.attributes))
