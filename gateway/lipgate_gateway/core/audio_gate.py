"""The audio gate: forwards speech only if it is fresh, granted and from a trusted sender, and re-encrypts it."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from lipgate_gateway.core.events import AnnouncementEnded, CodedReason, GatewayEvent, StreamEnded
from lipgate_gateway.core.registry import GATEWAY_NAME, DeviceRegistry
from lipgate_gateway.core.sessions import PeerSession, SessionTable
from lipgate_gateway.core.streams import Announcement, InboundStream, OutboundStream
from lipgate_link.protocol.clock import is_fresh
from lipgate_link.protocol.messages import (
    BYTES_PER_SAMPLE,
    MAX_CHUNK_BYTES,
    PRIORITIES,
    RENEWAL_INTERVAL_S,
    SEND_WINDOW_S,
    AudioChunk,
    LeaseRenewal,
    MicrophoneChunk,
    SetFaceState,
    SpeechResult,
    StreamCut,
    StreamOutcome,
    StreamProgress,
    StreamStart,
)
from lipgate_link.protocol.reasons import ReasonCode

MAX_STREAMS_PER_KEY = 64
MAX_BUFFERED_BYTES = 32 << 20  # for each key, of audio sent faster than it plays
PEER_TIMEOUT_S = 3.0  # without a message from the sender or the appliance
MAX_AUDIO_GAP_S = 30.0  # without audio on an unfinished stream
MAX_CACHED_OUTCOMES = 1024  # kept for senders that missed theirs

_STREAM_ID_BYTES = 6
_CANCELLED = CodedReason(ReasonCode.CANCELLED, "cancelled by the sender")


class AudioGate:
    """Handles the speech messages of authenticated sessions, and appends a `StreamEnded` to `events` for each result.

    `get_denial(name)` returns why a device is not trusted to speak or to play, or None if it is trusted.
    `get_alarm_denial(name, requires_trust)` does the same for the node that triggered a rule's announcement.
    """

    def __init__(
        self,
        registry: DeviceRegistry,
        session_table: SessionTable,
        get_denial: Callable[[str], CodedReason | None],
        get_alarm_denial: Callable[[str, bool], CodedReason | None],
        events: list[GatewayEvent],
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self._registry = registry
        self._session_table = session_table
        self._get_denial = get_denial
        self._get_alarm_denial = get_alarm_denial
        self._events = events
        self._random_bytes = random_bytes
        self._inbound_streams: dict[tuple[PeerSession | None, int], InboundStream] = {}
        self._outbound_streams: dict[int, OutboundStream] = {}
        self._cached_outcomes: dict[tuple[PeerSession, int], StreamOutcome] = {}

    def handle_start(self, session: PeerSession, start: StreamStart, now: float) -> None:
        stream_key = (session, start.stream_id)
        if stream_key not in self._inbound_streams and stream_key not in self._cached_outcomes:
            self._open_stream(InboundStream(session.device_name, start, session, now, now), now)

    def handle_audio(self, session: PeerSession, chunk: AudioChunk, now: float) -> None:
        if stream := self._verify_message(session, chunk, now):
            self._forward_chunk(stream, chunk, now)

    def handle_lease_renewal(self, session: PeerSession, renewal: LeaseRenewal, now: float) -> None:
        if outcome := self._cached_outcomes.get((session, renewal.stream_id)):
            session.send_message(outcome)
        elif stream := self._verify_message(session, renewal, now):
            stream.declared_samples = max(stream.declared_samples, renewal.sent_samples)
            if renewal.is_last:
                self._set_total_samples(stream, renewal.sent_samples, now)

    def handle_cut(self, session: PeerSession, cut: StreamCut, _now: float) -> None:
        if outcome := self._cached_outcomes.get((session, cut.stream_id)):
            session.send_message(outcome)
        elif stream := self._inbound_streams.get((session, cut.stream_id)):
            self._cut_inbound(stream, _CANCELLED)
        else:  # the cut may have been reordered before its start
            self._send_outcome(session, StreamOutcome(cut.stream_id, "cut", _CANCELLED.text, _CANCELLED.code))

    def handle_progress(self, session: PeerSession, progress: StreamProgress, now: float) -> None:
        outbound = self._outbound_streams.get(progress.stream_id)
        if outbound and outbound.session is session:
            outbound.played_samples = max(outbound.played_samples, progress.played_samples)
            outbound.last_progress_at = now
            outbound.send_buffered_chunks(now)

    def handle_outcome(self, session: PeerSession, outcome: StreamOutcome, _now: float) -> None:
        outbound = self._outbound_streams.get(outcome.stream_id)
        if outbound and outbound.session is session:
            self._close_outbound(outbound, outcome.result, CodedReason(outcome.reason_code, outcome.reason))

    def handle_face_state(self, session: PeerSession, message: SetFaceState, now: float) -> None:
        if not is_fresh(message.echo, now) or self._get_denial(session.device_name):
            return
        for appliance in self._registry.find_appliances(message.peer):
            if session.peer.device.get_max_priority(appliance) is not None:
                for receiver in self._session_table.get_active_sessions(appliance.name, now):
                    echo = receiver.clock.estimate_tick(now)
                    receiver.send_message(replace(message, echo=echo, peer=session.device_name))

    def handle_microphone_chunk(self, session: PeerSession, chunk: MicrophoneChunk, now: float) -> None:
        """Forward `chunk` to the voice service that it names, if that service has a grant on the appliance."""
        voice = self._registry.get(chunk.peer)
        if not voice or voice.kind != "voice" or voice.get_max_priority(session.peer.device) is None:
            return
        if not is_fresh(chunk.echo, now) or self._get_denial(voice.name) or self._get_denial(session.device_name):
            return
        for receiver in self._session_table.get_active_sessions(voice.name, now):
            if receiver.is_listening:
                receiver.send_message(replace(chunk, echo=receiver.clock.estimate_tick(now), peer=session.device_name))

    def play_announcement(
        self, source: str, start: StreamStart, pcm: bytes, now: float, announcement: Announcement | None
    ) -> None:
        """Play the gateway's own audio, which needs no grant. If `source` is a node, it is checked throughout."""
        stream = InboundStream(
            source, replace(start, stream_id=self._generate_stream_id()), None, now, now, announcement
        )
        self._open_stream(stream, now)
        if not stream.outbound_streams:
            return
        for offset in range(0, len(pcm), MAX_CHUNK_BYTES):
            chunk = AudioChunk(0, 0, offset // BYTES_PER_SAMPLE, pcm[offset : offset + MAX_CHUNK_BYTES])
            self._forward_chunk(stream, chunk, now)
        self._set_total_samples(stream, len(pcm) // BYTES_PER_SAMPLE, now)

    def get_target_refusal(self, target: str, now: float) -> CodedReason | None:
        """Return why no appliance of `target` would accept the gateway's own audio, or None if one would."""
        refusals = [
            self._get_denial(appliance.name) or self._check_presence(appliance.name, now)
            for appliance in self._registry.find_appliances(target)
        ]
        if not refusals:
            return _build_unknown_target_reason(target)
        return refusals[0] if all(refusals) else None

    def cut_unauthorised_streams(self) -> None:
        """Cut every stream that would be refused now. Call this after any change to trust or to the registry."""
        for outbound in list(self._outbound_streams.values()):
            stream = outbound.inbound
            if reason := self._check_source(stream) or self._check_appliance(stream, outbound.session.device_name):
                self._cut_outbound(outbound, reason)

    def cut_device_streams(self, name: str, reason: CodedReason) -> None:
        """Cut every stream that the device `name` sends or plays."""
        for outbound in list(self._outbound_streams.values()):
            if name in (outbound.inbound.source, outbound.session.device_name):
                self._cut_outbound(outbound, reason)

    def poll(self, now: float) -> None:
        for stream in list(self._inbound_streams.values()):
            if now >= stream.next_renewal_at:
                stream.next_renewal_at = now + RENEWAL_INTERVAL_S
                self._renew_stream(stream, now)

    def _open_stream(self, stream: InboundStream, now: float) -> None:
        if refusal := self._check_start(stream, now):
            self._record_result(stream, stream.start.peer, "refused", refusal)
        else:
            for appliance in self._registry.find_appliances(stream.start.peer):
                self._open_outbound(stream, appliance.name, now)
        self._inbound_streams[stream.sender, stream.start.stream_id] = stream
        stream.next_renewal_at = now + RENEWAL_INTERVAL_S
        self._close_inbound_if_done(stream)

    def _open_outbound(self, stream: InboundStream, appliance_name: str, now: float) -> None:
        if refusal := self._check_appliance(stream, appliance_name) or self._check_presence(appliance_name, now):
            self._record_result(stream, appliance_name, "refused", refusal)
            return
        session = self._session_table.get_active_sessions(appliance_name, now)[0]
        outbound = OutboundStream(self._generate_stream_id(), stream, session, now)
        self._outbound_streams[outbound.stream_id] = outbound
        stream.outbound_streams.append(outbound)
        echo = session.clock.estimate_tick(now)
        session.send_message(replace(stream.start, stream_id=outbound.stream_id, echo=echo, peer=stream.source))

    def _check_start(self, stream: InboundStream, now: float) -> CodedReason | None:
        """Return why `stream` is refused for all of its appliances, or None."""
        source = stream.source
        if stream.sender and not is_fresh(stream.start.echo, now):
            return CodedReason(ReasonCode.DELAYED, "delayed on the way")
        if sum(other.source == source for other in self._inbound_streams.values()) >= MAX_STREAMS_PER_KEY:
            return CodedReason(ReasonCode.TOO_MANY_STREAMS, f"{source} already has {MAX_STREAMS_PER_KEY} streams open")
        if denial := self._check_source(stream):
            return denial
        if not self._registry.find_appliances(stream.start.peer):
            return _build_unknown_target_reason(stream.start.peer)
        return None

    def _check_source(self, stream: InboundStream) -> CodedReason | None:
        """Return why the source of `stream` is not trusted, or None."""
        if stream.announcement:
            return self._get_alarm_denial(stream.source, stream.announcement.requires_trust)
        return None if stream.source == GATEWAY_NAME else self._get_denial(stream.source)

    def _check_presence(self, appliance_name: str, now: float) -> CodedReason | None:
        if self._session_table.get_active_sessions(appliance_name, now):
            return None
        return CodedReason(ReasonCode.OFFLINE, f"{appliance_name} is offline")

    def _check_appliance(self, stream: InboundStream, appliance_name: str) -> CodedReason | None:
        """Return why `stream` may not play on this appliance, or None."""
        if denial := self._get_denial(appliance_name):
            return denial
        if stream.sender is None:
            return None
        max_priority = stream.sender.peer.device.get_max_priority(self._registry[appliance_name])
        if max_priority is None:
            return CodedReason(ReasonCode.NO_GRANT, f"{stream.source} has no grant to speak on {appliance_name}")
        if max_priority < stream.start.priority:
            text = f"{stream.source} may speak on {appliance_name} only up to priority {PRIORITIES[max_priority]}"
            return CodedReason(ReasonCode.PRIORITY_NOT_GRANTED, text)
        return None

    def _verify_message(
        self, session: PeerSession, message: AudioChunk | LeaseRenewal, now: float
    ) -> InboundStream | None:
        """Return the stream of `message` if the message is fresh and its source is still trusted."""
        stream = self._inbound_streams.get((session, message.stream_id))
        if stream is None or not is_fresh(message.echo, now):
            return None
        if denial := self._check_source(stream):
            self._cut_inbound(stream, denial)
            return None
        stream.last_message_at = now
        return stream

    def _forward_chunk(self, stream: InboundStream, chunk: AudioChunk, now: float) -> None:
        stream.end_offset = max(stream.end_offset, chunk.end_offset)
        stream.received_samples += len(chunk.pcm) // BYTES_PER_SAMPLE
        stream.last_audio_at = now
        if stream.received_samples > stream.end_offset:
            self._cut_inbound(stream, CodedReason(ReasonCode.OVERLAPPING_CHUNKS, "the sender's chunks overlap"))
        for outbound in stream.outbound_streams:
            outbound.enqueue_chunk(chunk, now)
        is_buffering = any(outbound.buffered_chunks for outbound in stream.outbound_streams)
        if stream.sender and is_buffering and self._count_buffered_bytes(stream.source) > MAX_BUFFERED_BYTES:
            text = f"sent more than {MAX_BUFFERED_BYTES >> 20} MB ahead of what has been played"
            self._cut_inbound(stream, CodedReason(ReasonCode.BUFFER_OVERFLOW, text))

    def _count_buffered_bytes(self, source: str) -> int:
        # The outbound streams of one inbound stream share their chunks, so only the longest buffer counts.
        streams = (stream for stream in self._inbound_streams.values() if stream.source == source)
        return sum(max(outbound.buffered_bytes for outbound in stream.outbound_streams) for stream in streams)

    def _set_total_samples(self, stream: InboundStream, total_samples: int, now: float) -> None:
        if stream.total_samples is None:
            stream.total_samples = total_samples
            for outbound in stream.outbound_streams:
                outbound.send_buffered_chunks(now)

    def _renew_stream(self, stream: InboundStream, now: float) -> None:
        """Cut `stream` if it has failed; otherwise renew its leases and report progress to its sender."""
        played_samples = max(outbound.played_samples for outbound in stream.outbound_streams)
        if played_samples + SEND_WINDOW_S / 2 * stream.start.sample_rate < stream.end_offset:
            stream.last_audio_at = now  # the sender is waiting for playback, so it has not stalled
        if reason := self._check_source(stream) or _check_timeouts(stream, now):
            self._cut_inbound(stream, reason)
        for outbound in list(stream.outbound_streams):
            if now - outbound.last_progress_at > PEER_TIMEOUT_S or not outbound.session.is_open:
                text = f"lost touch with {outbound.session.device_name}"
                self._cut_outbound(outbound, CodedReason(ReasonCode.CONNECTION_LOST, text))
            else:
                outbound.renew_lease(now)
        if stream.outbound_streams and stream.sender:
            # Lost trailing samples count as played; otherwise they would close the send window for good.
            lost_samples = max(0, stream.declared_samples - stream.end_offset)
            stream.sender.send_message(StreamProgress(stream.start.stream_id, played_samples + lost_samples))

    def _cut_inbound(self, stream: InboundStream, reason: CodedReason) -> None:
        for outbound in list(stream.outbound_streams):
            self._cut_outbound(outbound, reason)

    def _cut_outbound(self, outbound: OutboundStream, reason: CodedReason) -> None:
        outbound.session.send_message(StreamCut(outbound.stream_id, reason.text, reason.code))
        self._close_outbound(outbound, "cut", reason)

    def _close_outbound(self, outbound: OutboundStream, result: SpeechResult, reason: CodedReason) -> None:
        del self._outbound_streams[outbound.stream_id]
        outbound.inbound.outbound_streams.remove(outbound)
        self._record_result(outbound.inbound, outbound.session.device_name, result, reason)
        self._close_inbound_if_done(outbound.inbound)

    def _record_result(
        self, stream: InboundStream, appliance_name: str, result: SpeechResult, reason: CodedReason
    ) -> None:
        stream.results[appliance_name] = (result, reason)
        event = StreamEnded(
            source=stream.source,
            appliance=appliance_name,
            result=result,
            reason=reason.text,
            priority=PRIORITIES[stream.start.priority],
            caption=stream.start.caption,
            duration_s=stream.end_offset / stream.start.sample_rate,
            reason_code=reason.code,
            source_state=stream.announcement.source_state if stream.announcement else "",
        )
        self._events.append(event)

    def _close_inbound_if_done(self, stream: InboundStream) -> None:
        if not stream.outbound_streams:
            del self._inbound_streams[stream.sender, stream.start.stream_id]
            if stream.sender:
                self._send_outcome(stream.sender, stream.build_outcome())
            elif announcement := stream.announcement:
                is_played = any(result == "played" for result, _ in stream.results.values())
                self._events.append(
                    AnnouncementEnded(announcement.announcement_id, is_played, stream.build_outcome().reason)
                )

    def _send_outcome(self, session: PeerSession, outcome: StreamOutcome) -> None:
        session.send_message(outcome)
        self._cached_outcomes[session, outcome.stream_id] = outcome
        if len(self._cached_outcomes) > MAX_CACHED_OUTCOMES:
            del self._cached_outcomes[next(iter(self._cached_outcomes))]

    def _generate_stream_id(self) -> int:
        """Return a random ID, since an appliance may remember the IDs that were used before a gateway restart."""
        return int.from_bytes(self._random_bytes(_STREAM_ID_BYTES))


def _build_unknown_target_reason(target: str) -> CodedReason:
    return CodedReason(ReasonCode.UNKNOWN_TARGET, f"no appliance or group is named {target}")


def _check_timeouts(stream: InboundStream, now: float) -> CodedReason | None:
    """Return which timeout the sender of an unfinished stream has exceeded, or None."""
    if stream.total_samples is not None:
        return None
    if stream.sender and (now - stream.last_message_at > PEER_TIMEOUT_S or not stream.sender.is_open):
        return CodedReason(ReasonCode.CONNECTION_LOST, "lost touch with the sender")
    if now - stream.last_audio_at > MAX_AUDIO_GAP_S:
        return CodedReason(ReasonCode.SENDER_STALLED, f"no audio came for {MAX_AUDIO_GAP_S:.0f} s")
    return None
