"""The Python API for sending speech through the gateway."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from lipgate_errors import InputError
from lipgate_link.endpoints.runner import EndpointRunner
from lipgate_link.endpoints.sender import SenderEndpoint, SenderEvent
from lipgate_link.endpoints.utterance_assembler import Utterance, UtteranceAssembler
from lipgate_link.keys import Bundle
from lipgate_link.pcm import AudioInput, iter_pcm_chunks
from lipgate_link.protocol.messages import DEFAULT_EXPIRY_S, FACE_STATES, FaceState, MicrophoneChunk, SpeechResult
from lipgate_link.protocol.reasons import ReasonCode
from lipgate_link.transports.mqtt import DeviceMqttTransport

MAX_BACKLOG_S = 10.0  # of unsent audio, before `Speech.write` blocks
MAX_QUEUED_UTTERANCES = 64
MAX_TIMEOUT_S = 86400
CANCEL_CONFIRMATION_TIMEOUT_S = 1.0


def get_default_key_path() -> Path:
    config_directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("LIPGATE_KEY") or config_directory / "lipgate" / "voice.key")


@dataclass(frozen=True)
class Outcome:
    """How speech ended. It is true if the speech was played to its end.

    `reason` is for people. `reason_code` is a `ReasonCode` value for programs, or empty if the gateway sent none.
    """

    result: SpeechResult
    reason: str = ""
    reason_code: str = ""

    def __bool__(self) -> bool:
        return self.result == "played"

    def __str__(self) -> str:
        return f"{self.result}: {self.reason}" if self.reason else self.result


class Speech:
    """An open audio stream, returned by `Voice.start`."""

    def __init__(self, runner: EndpointRunner, endpoint: SenderEndpoint, stream_id: int) -> None:
        self.outcome: Outcome | None = None
        self._runner = runner
        self._endpoint = endpoint
        self._stream_id = stream_id

    def write(self, audio: AudioInput | Iterable[AudioInput]) -> None:
        """Append audio, blocking while the backlog is full. Stops consuming `audio` once there is an outcome."""
        for pcm in iter_pcm_chunks(audio):
            self._runner.wait_until(lambda: self._endpoint.get_backlog_seconds(self._stream_id) < MAX_BACKLOG_S)
            if self.outcome is not None:
                return
            with self._runner.lock_endpoint() as now:
                self._endpoint.write_audio(self._stream_id, pcm, now)

    def end_stream(self) -> None:
        """Mark the end of the audio, without waiting for playback."""
        with self._runner.lock_endpoint() as now:
            self._endpoint.write_audio(self._stream_id, b"", now, is_last=True)

    def cancel(self) -> None:
        """Stop playback. Any thread may call this."""
        with self._runner.lock_endpoint():
            self._endpoint.cancel_stream(self._stream_id)

    def wait(self) -> Outcome:
        """End the stream, and block until it has been played, refused or cut."""
        self.end_stream()
        self._runner.wait_until(lambda: self.outcome is not None)
        assert self.outcome is not None
        return self.outcome


class Voice:
    """A thread-safe connection to the gateway, which reconnects automatically.

        with Voice("assistant.key") as voice:
            outcome = voice.say(samples, rate=22050, to="lobby")

    `key` is the file that `lipgate gateway enrol` wrote. Connecting or starting speech raises `ConnectionError` if no
    broker is reachable within `timeout` seconds, and `TimeoutError` if the gateway does not answer.
    """

    def __init__(self, key: str | Path | Bundle | None = None, *, timeout: float = 5.0) -> None:
        bundle = key if isinstance(key, Bundle) else Bundle.load(key or get_default_key_path())
        if not 0 <= timeout <= MAX_TIMEOUT_S:
            raise InputError(f"the timeout must be from 0 to {MAX_TIMEOUT_S} seconds, not {timeout:g}")
        self._timeout = timeout
        self._endpoint = SenderEndpoint(bundle)
        self._open_streams: dict[int, Speech] = {}
        self._assembler = UtteranceAssembler()
        self._utterances: deque[Utterance] = deque(maxlen=MAX_QUEUED_UTTERANCES)
        self._runner = EndpointRunner(self._endpoint, partial(DeviceMqttTransport, bundle), self._handle_events)
        self._runner.start()
        try:
            self._runner.wait_until_joined(timeout)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def say(
        self,
        audio: AudioInput | Iterable[AudioInput],
        rate: int,
        to: str,
        *,
        priority: str = "normal",
        caption: str = "",
        expression: str = "",
        expiry: float = DEFAULT_EXPIRY_S,
    ) -> Outcome:
        """Play `audio`, a buffer or an iterable of buffers, and wait for the outcome. The rest is as in `start`."""
        chunks = iter_pcm_chunks(audio)
        first_chunk = next(chunks, None)
        if first_chunk is None:
            raise InputError("there is no audio to say")
        speech = self.start(rate, to, priority=priority, caption=caption, expression=expression, expiry=expiry)
        try:
            speech.write(first_chunk)
            speech.write(chunks)
            return speech.wait()
        except BaseException:
            speech.cancel()
            raise

    def start(
        self,
        rate: int,
        to: str,
        *,
        priority: str = "normal",
        caption: str = "",
        expression: str = "",
        expiry: float = DEFAULT_EXPIRY_S,
    ) -> Speech:
        """Open a stream of mono audio at `rate` Hz to the appliance or group `to`.

        `expiry` is how many seconds it may wait behind other speech. An invalid argument raises `InputError`.
        """
        self._runner.wait_until_joined(self._timeout)
        with self._runner.lock_endpoint() as now:
            stream_id = self._endpoint.start_stream(
                to, int(rate), now, priority=priority, caption=caption, expression=expression, expiry=expiry
            )
            speech = Speech(self._runner, self._endpoint, stream_id)
            self._open_streams[stream_id] = speech
            return speech

    def show(self, state: FaceState, to: str, *, expression: str = "") -> None:
        """Set the face of `to` to `idle`, `listening` or `thinking` while it is not speaking."""
        if state not in FACE_STATES:
            raise InputError(f"state {state!r} is not one of {', '.join(FACE_STATES)}")
        with self._runner.lock_endpoint() as now:
            self._endpoint.set_face_state(to, state, now, expression)

    def listen(self, timeout: float | None = None) -> Iterator[Utterance]:
        """Yield utterances from the appliances configured for this voice, until `close` or `timeout` idle seconds."""
        with self._runner.lock_endpoint() as now:
            self._endpoint.start_listening(now)
        return self._iter_utterances(timeout)

    def close(self) -> None:
        """Cancel all speech that has no outcome yet, and disconnect."""
        with self._runner.lock_endpoint():
            had_open_streams = bool(self._open_streams)
            for stream_id, speech in self._open_streams.items():
                self._endpoint.cancel_stream(stream_id)
                speech.outcome = Outcome("cut", "cancelled by the sender", ReasonCode.CANCELLED)
            self._open_streams.clear()
        if had_open_streams:  # some brokers drop the last messages of a client that disconnects
            self._runner.confirm_delivery(CANCEL_CONFIRMATION_TIMEOUT_S)
        self._runner.close()

    def _iter_utterances(self, timeout: float | None) -> Iterator[Utterance]:
        while self._runner.wait_until(lambda: self._utterances, timeout):
            yield self._utterances.popleft()

    def _handle_events(self, events: list[SenderEvent], now: float) -> None:
        for event in events:
            if isinstance(event, MicrophoneChunk):
                self._utterances += self._assembler.add_chunk(event, now)
            elif speech := self._open_streams.pop(event.stream_id, None):
                speech.outcome = Outcome(event.result, event.reason, event.reason_code)
        self._utterances += self._assembler.poll(now)
