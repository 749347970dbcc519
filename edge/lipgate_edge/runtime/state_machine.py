"""The appliance's logic. It turns packets and phrases into playback commands, packets and events. No I/O."""

from collections import Counter
from itertools import count
from math import inf
from typing import NamedTuple

import numpy as np

from lipgate_edge.playback import PlaybackFinished, PlaybackStarted, Player, SpeechStream
from lipgate_edge.runtime.display_state import DisplayStateTracker
from lipgate_edge.runtime.events import ControllerEvent
from lipgate_edge.runtime.vad import UtteranceChunk, VoiceActivityDetector
from lipgate_link.endpoints import appliance as link
from lipgate_link.keys import Bundle
from lipgate_link.pcm import encode_pcm
from lipgate_link.phrases import Phrase
from lipgate_link.protocol.messages import PRIORITY_URGENT, AudioChunk, SetFaceState, StreamCut, StreamStart
from lipgate_link.protocol.reasons import ReasonCode
from lipgate_models.array_types import FloatArray

# The microphone is muted during playback, and for these margins before and after it, to suppress echo.
MUTE_BEFORE_PLAYBACK_S = 0.1
MUTE_AFTER_PLAYBACK_S = 0.4
REPLY_TIMEOUT_S = 5.0  # how long the face shows `thinking` after an utterance

_PCM_DTYPE = "<i2"


class _PhraseStreamId(NamedTuple):
    """The stream ID of an installed phrase. The ID of a stream from the gateway is an int."""

    number: int
    phrase_name: str


class ApplianceStateMachine:
    """Uses the clock of `player`. Not thread-safe. After any call, transmit `endpoint.outgoing()`.

    Audio reaches the player in two ways only: from `receive_packet`, after the endpoint has verified it, and from
    `play_phrase`, whose argument has been decrypted with the appliance's key.
    """

    def __init__(self, bundle: Bundle, player: Player) -> None:
        self.player = player
        self.endpoint = link.ApplianceEndpoint(bundle)
        self.display = DisplayStateTracker()
        self.event_counts: Counter[str] = Counter()
        self.speaker_error: str | None = None  # set by the owner; appended to the reason for SPEAKER_MISSING
        self._events: list[ControllerEvent] = []
        self._phrase_numbers = count(1)
        self._microphone_unmute_time = -inf
        self._last_presence_event: ControllerEvent | None = None

    def receive_packet(self, packet: bytes) -> None:
        now = self.player.clock()
        for event in self.endpoint.receive(packet, now):
            self._handle_endpoint_event(event, now)
        self.player.mute_deadline = self.endpoint.lease_deadline

    def poll_events(self) -> list[ControllerEvent]:
        """Run the timers and return the new events. Call it at least every 50 ms while speech is pending."""
        now = self.player.clock()
        for speech in self.player.pending_streams:
            if isinstance(speech.id, int):
                self.endpoint.update_progress(speech.id, self.player.get_consumed_samples(speech.id))
        self.endpoint.speaker_delay = self.player.output_delay_s
        for endpoint_event in self.endpoint.poll(now):
            self._handle_endpoint_event(endpoint_event, now)
        for playback_event in self.player.poll_events():
            if isinstance(playback_event, PlaybackStarted):
                self.display.handle_stream_started(playback_event.speech)
                self._events.append(_create_speech_event("started", playback_event.speech))
            else:
                self._handle_playback_finished(playback_event, now)
        self.player.mute_deadline = self.endpoint.lease_deadline
        events = self._events
        self._events = []
        self.event_counts.update(str(event["event"]) for event in events)
        return events

    def play_phrase(self, phrase: Phrase) -> int:
        """Queue an installed phrase, and return the `id` that its events will carry."""
        stream_id = _PhraseStreamId(next(self._phrase_numbers), phrase.name)
        speech = SpeechStream(
            stream_id,
            phrase.sample_rate,
            source="controller",
            priority=phrase.priority,
            is_urgent=phrase.priority == PRIORITY_URGENT,
            caption=phrase.caption,
            expression=phrase.expression,
        )
        self.player.play_recording(speech, np.frombuffer(phrase.pcm, _PCM_DTYPE))
        return stream_id.number

    def cancel_phrase(self, id_or_name: int | str) -> int:
        """Cut the pending phrases that have this id or name, and return their number."""
        stream_ids = [
            speech.id
            for speech in self.player.pending_streams
            if isinstance(speech.id, _PhraseStreamId) and id_or_name in (speech.id.number, speech.id.phrase_name)
        ]
        for stream_id in stream_ids:
            self.player.cut_stream(stream_id, "cancelled by the controller", ReasonCode.CANCELLED)
        return len(stream_ids)

    def process_microphone_audio(
        self, samples: FloatArray, detector: VoiceActivityDetector, voice_name: str
    ) -> list[UtteranceChunk]:
        """Send the utterances in `samples` to the voice service `voice_name`, and return their chunks.

        The audio is discarded during playback, and while the gateway is disconnected.
        """
        now = self.player.clock()
        if self.display.current_speech or self.player.get_position(MUTE_BEFORE_PLAYBACK_S):
            self._microphone_unmute_time = now + MUTE_AFTER_PLAYBACK_S
        is_muted = now < self._microphone_unmute_time or not self.endpoint.is_connected
        chunks = detector.interrupt_utterance() if is_muted else detector.push_samples(samples)
        for chunk in chunks:
            pcm = encode_pcm(chunk.samples)
            self.endpoint.send_microphone_audio(voice_name, pcm, detector.sample_rate, now, is_last=chunk.is_last)
            if chunk.is_last and not is_muted:
                self.display.request_state("thinking", "", now, REPLY_TIMEOUT_S)
                self._events.append({"event": "heard", "voice": voice_name})
        self.display.is_listening = detector.is_active
        return chunks

    def report_perception_event(self, event: ControllerEvent) -> None:
        """Queue an event from the camera for `poll_events`, and send it to the gateway if that is connected."""
        self._events.append(event)
        if event["event"] == "presence":
            self._last_presence_event = event
        if self.endpoint.is_connected:
            self._send_notice(event)

    def _send_notice(self, event: ControllerEvent) -> None:
        attributes = {key: value for key, value in event.items() if key != "event"}
        self.endpoint.send_notice(str(event["event"]), attributes)

    def _handle_endpoint_event(self, event: link.ApplianceEvent, now: float) -> None:
        match event:
            case AudioChunk():
                self.player.add_samples(event.stream_id, np.frombuffer(event.pcm, _PCM_DTYPE), event.sample_offset)
            case StreamStart():
                speech = SpeechStream(
                    event.stream_id,
                    event.sample_rate,
                    source=event.peer,
                    priority=event.priority,
                    is_urgent=event.priority == PRIORITY_URGENT,
                    caption=event.caption,
                    expression=event.expression,
                    expiry_s=event.expiry,
                )
                self.display.handle_stream_opened(speech, now)
                self.player.open_stream(speech)
            case link.StreamComplete():
                self.player.end_stream(event.stream_id, event.sample_count)
            case StreamCut():
                self.player.cut_stream(event.stream_id, event.reason, event.reason_code)
            case SetFaceState():
                self.display.request_state(event.state, event.expression, now)
            case link.StreamRefused():
                self._events.append({"event": "refused", "source": None, "reason": event.reason})
            case link.GatewayConnectionChanged():
                self.display.is_disconnected = not event.is_connected
                self._events.append({"event": "gateway", "present": event.is_connected})
                if event.is_connected and self._last_presence_event:  # presence may have changed during the outage
                    self._send_notice(self._last_presence_event)

    def _handle_playback_finished(self, finished: PlaybackFinished, now: float) -> None:
        speech = finished.speech
        was_played = finished.outcome == "played"
        self.display.handle_stream_finished(speech, was_played, now)
        reason = finished.reason
        if finished.reason_code == ReasonCode.SPEAKER_MISSING and self.speaker_error:
            reason = f"{reason}: {self.speaker_error}"
        event_name = "spoke" if was_played else finished.outcome
        if isinstance(speech.id, _PhraseStreamId):
            self.endpoint.send_notice(event_name, {"phrase": speech.id.phrase_name, "reason": reason})
        elif isinstance(speech.id, int):
            self.endpoint.report_outcome(speech.id, finished.outcome, reason, finished.reason_code)
        self._events.append(_create_speech_event(event_name, speech) | {"reason": reason})


def _create_speech_event(name: str, speech: SpeechStream) -> ControllerEvent:
    event: ControllerEvent = {"event": name, "source": speech.source, "caption": speech.caption}
    if isinstance(speech.id, _PhraseStreamId):
        event |= {"id": speech.id.number, "phrase": speech.id.phrase_name}
    return event
