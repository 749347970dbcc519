"""The description of a speech stream, and what the schedule reports about it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lipgate_edge.playback.audio_buffer import AudioBuffer

RENDER_AHEAD_S = 0.3  # how far beyond the speaker's position a video frame may be rendered

type PlaybackOutcome = Literal["played", "refused", "cut"]


@dataclass(frozen=True)
class SpeechStream:
    """A stream with a higher `priority` plays first. If it `is_urgent`, it also interrupts one of lower priority."""

    id: Hashable
    sample_rate: int
    source: str = ""
    priority: int = 0
    is_urgent: bool = False
    caption: str = ""
    expression: str = ""
    expiry_s: float = 5.0  # the maximum wait in the queue


@dataclass(frozen=True)
class PlaybackStarted:
    """The speaker has output the stream's first sample."""

    speech: SpeechStream


@dataclass(frozen=True)
class PlaybackFinished:
    """Emitted exactly once for each stream. The outcome is `played` only after the last sample has been output."""

    speech: SpeechStream
    outcome: PlaybackOutcome
    reason: str = ""
    reason_code: str = ""  # a `ReasonCode`, or the code that the gateway sent


type PlaybackEvent = PlaybackStarted | PlaybackFinished


class PlaybackPosition(NamedTuple):
    """The point in a stream that the speaker is outputting."""

    speech: SpeechStream
    offset_s: float
    audio: AudioBuffer
    is_complete: bool  # the stream has ended, so `audio` will not grow

    @property
    def can_render_ahead(self) -> bool:
        return self.is_complete or self.audio.sample_count / self.audio.sample_rate > self.offset_s + RENDER_AHEAD_S
