"""Scheduling of speech streams on the speaker's clock, and the lip motion that follows that clock."""

from lipgate_edge.playback.player import Player
from lipgate_edge.playback.schedule import PlaybackSchedule
from lipgate_edge.playback.streams import (
    PlaybackEvent,
    PlaybackFinished,
    PlaybackPosition,
    PlaybackStarted,
    SpeechStream,
)

__all__ = [
    "PlaybackEvent",
    "PlaybackFinished",
    "PlaybackPosition",
    "PlaybackSchedule",
    "PlaybackStarted",
    "Player",
    "SpeechStream",
]
