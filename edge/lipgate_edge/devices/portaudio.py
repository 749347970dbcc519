"""The hardware speaker and microphone. Each is selected by name, opened at its own rate, and reopened on failure."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from lipgate_edge.devices import AUDIO_BLOCK_S, AudioCallback
from lipgate_edge.devices.audio_lookup import Direction, find_audio_device, import_sounddevice, read_card_ids
from lipgate_edge.devices.pacing import iterate_ticks
from lipgate_models.array_types import FloatArray

logger = logging.getLogger(__name__)

CALLBACK_TIMEOUT_S = 1.0
HEALTH_CHECK_INTERVAL_S = 0.5
MIN_RETRY_DELAY_S = 0.1
MAX_RETRY_DELAY_S = 2.0
MIN_RECOVERY_S = 0.5  # how long a stream must run after a stop to count as working; each further stop doubles it
MAX_RECOVERY_S = 60.0
STREAM_LATENCY_S = 0.06
OUTPUT_BLOCK_S = 0.03  # each block wakes two threads, even in silence; a longer one would delay speech
FALLBACK_SAMPLE_RATE_HZ = 8000
MAX_QUEUED_INPUT_S = 5.0


class _ReopeningStream:
    """One PortAudio stream that is reopened with exponential backoff.

    A faulty device may open every time and then stop, so `error_message` stays set until it has kept running.
    """

    _lock = threading.RLock()
    _open_streams: ClassVar[set[_ReopeningStream]] = set()
    _scanned_cards: ClassVar[dict[int, str] | None] = None

    def __init__(self, direction: Direction, name: str | None, callback: Callable[[Any, int, float], None]) -> None:
        self.error_message: str | None = "not opened yet"
        self.sample_rate = 48000
        self._direction = direction
        self._name = name
        self._callback = callback
        self._stream: Any = None
        self._last_callback_time = 0.0
        self._open_time = 0.0
        self._stop_count = 0  # since the stream last ran for MAX_RECOVERY_S
        self._recovery_s = 0.0
        self._retry_time = 0.0
        self._retry_delay_s = MIN_RETRY_DELAY_S

    def ensure_open(self) -> bool:
        """Detect a failure, reopen the stream if a retry is due, and return True if it is running."""
        with self._lock:
            try:
                is_stalled = time.monotonic() - self._last_callback_time > CALLBACK_TIMEOUT_S
                if self._stream and (not self._stream.active or is_stalled):
                    self._record_stop()
                if not self._stream and time.monotonic() >= self._retry_time:
                    self._open_stream()
                if self._stream:
                    self._check_recovery()
            except Exception as error:  # PortAudioError, whose module may be what is missing
                self._record_failure(str(error))
            return self._stream is not None

    def require_device(self) -> None:
        with self._lock:
            find_audio_device(self._direction, self._name)

    def close(self) -> None:
        with self._lock:
            stream = self._stream
            self._stream = None
            self._open_streams.discard(self)
            if stream:
                stream.abort()
                stream.close()

    def _open_stream(self) -> None:
        sounddevice = import_sounddevice()
        self._rescan_devices(sounddevice)
        device = find_audio_device(self._direction, self._name)
        is_output = self._direction == "output"
        stream_type = sounddevice.RawOutputStream if is_output else sounddevice.RawInputStream
        self.sample_rate = int(device["default_samplerate"])
        self._stream = stream_type(
            device=device["index"],
            samplerate=self.sample_rate,
            blocksize=round(self.sample_rate * (OUTPUT_BLOCK_S if is_output else AUDIO_BLOCK_S)),
            channels=min(2 if is_output else 1, device[f"max_{self._direction}_channels"]),
            dtype="float32",
            latency=STREAM_LATENCY_S,
            callback=self._handle_block,
        )
        self._open_streams.add(self)
        self._open_time = time.monotonic()
        self._last_callback_time = self._open_time
        self._stream.start()
        if self.error_message and self._stop_count:
            self.error_message = self._describe_stops()
        logger.info("audio %s: %s at %d Hz", self._direction, device["name"], self.sample_rate)

    def _rescan_devices(self, sounddevice: Any) -> None:
        """PortAudio lists devices only when it initialises, which ends every stream.

        So a failed microphone interrupts a working speaker only if the set of cards has changed.
        """
        cards = read_card_ids()
        scanned_cards = _ReopeningStream._scanned_cards
        is_speaker_retry = self._direction == "output" and self._retry_time > 0
        if scanned_cards is not None and (not self._open_streams or cards != scanned_cards or is_speaker_retry):
            for stream in list(self._open_streams):
                stream.close()
            with contextlib.suppress(sounddevice.PortAudioError):
                sounddevice._terminate()
            sounddevice._initialize()
        _ReopeningStream._scanned_cards = cards

    def _check_recovery(self) -> None:
        running_s = self._last_callback_time - self._open_time
        if running_s >= self._recovery_s:
            self.error_message = None
            self._retry_delay_s = MIN_RETRY_DELAY_S
        if running_s >= MAX_RECOVERY_S:
            self._stop_count = 0
            self._recovery_s = 0.0

    def _describe_stops(self) -> str:
        return f"the audio {self._direction} stopped" + (f" {self._stop_count} times" if self._stop_count > 1 else "")

    def _record_stop(self) -> None:
        self._stop_count += 1
        self._recovery_s = min(max(2 * self._recovery_s, MIN_RECOVERY_S), MAX_RECOVERY_S)
        self._record_failure(self._describe_stops())

    def _record_failure(self, message: str) -> None:
        if message != self.error_message:
            logger.warning("%s; trying again", message)
        self.error_message = message
        self.close()
        self._retry_time = time.monotonic() + self._retry_delay_s
        self._retry_delay_s = min(2 * self._retry_delay_s, MAX_RETRY_DELAY_S)

    def _handle_block(self, buffer: Any, sample_count: int, time_info: Any, _status: Any) -> None:
        self._last_callback_time = time.monotonic()
        latency_s = time_info.outputBufferDacTime - time_info.currentTime
        is_plausible = 0 < latency_s < CALLBACK_TIMEOUT_S  # some drivers report no times
        self._callback(buffer, sample_count, latency_s if is_plausible else STREAM_LATENCY_S)


class PortAudioSpeaker:
    """Stays open and plays silence, so that no syllable is clipped. While it is missing, the system clock paces it."""

    def __init__(self, name: str | None = None) -> None:
        self._stream = _ReopeningStream("output", name, self._fill_buffer)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._supervise_stream, name="speaker", daemon=True)

    @property
    def problem(self) -> str | None:
        return self._stream.error_message

    def require_device(self) -> Self:
        """Raise ResourceError unless the device exists, for callers that must not wait for it."""
        self._stream.require_device()
        return self

    def start(self, pull_samples: AudioCallback) -> None:
        self._pull_samples = pull_samples
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout=2 * CALLBACK_TIMEOUT_S)

    def _fill_buffer(self, buffer: Any, sample_count: int, latency_s: float) -> None:
        samples = self._pull_samples(sample_count, self._stream.sample_rate, latency_s, True)
        buffer[:] = samples if len(buffer) == samples.nbytes else samples.repeat(2)

    def _supervise_stream(self) -> None:
        sample_count = round(FALLBACK_SAMPLE_RATE_HZ * AUDIO_BLOCK_S)
        while not self._stop.is_set():
            if self._stream.ensure_open():
                self._stop.wait(HEALTH_CHECK_INTERVAL_S)
                continue
            for tick_time in iterate_ticks(AUDIO_BLOCK_S, self._stop):
                if self._stream.ensure_open():
                    break
                latency_s = tick_time + AUDIO_BLOCK_S - time.monotonic()
                self._pull_samples(sample_count, FALLBACK_SAMPLE_RATE_HZ, latency_s, False)
        self._stream.close()


class PortAudioMicrophone:
    """Yields audio resampled to `rate` Hz. The device is open only while `chunks` is being iterated."""

    def __init__(self, name: str | None = None, rate: int = 16000) -> None:
        self.rate = rate
        self._stream = _ReopeningStream("input", name, self._enqueue_block)
        self._is_closed = False

    @property
    def problem(self) -> str | None:
        return self._stream.error_message

    def require_device(self) -> Self:
        """Raise ResourceError unless the device exists, for callers that must not wait for it."""
        self._stream.require_device()
        return self

    def chunks(self) -> Iterator[FloatArray]:
        import soxr

        device_rate = self.rate
        resampler = None
        self._blocks: queue.Queue[FloatArray] = queue.Queue(maxsize=round(MAX_QUEUED_INPUT_S / AUDIO_BLOCK_S))
        try:
            while not self._is_closed:
                self._stream.ensure_open()
                try:
                    samples = self._blocks.get(timeout=0.1)
                except queue.Empty:
                    continue
                if self._stream.sample_rate != device_rate:
                    device_rate = self._stream.sample_rate
                    resampler = soxr.ResampleStream(device_rate, self.rate, 1, quality="MQ")
                if resampler:
                    samples = resampler.resample_chunk(samples)
                if len(samples):
                    yield samples
        finally:
            self._stream.close()

    def close(self) -> None:
        self._is_closed = True

    def _enqueue_block(self, buffer: Any, _sample_count: int, _latency_s: float) -> None:
        with contextlib.suppress(queue.Full):
            self._blocks.put_nowait(np.frombuffer(buffer, np.float32).copy())
