"""The state, expression and caption to display, derived from playback events and requests. No I/O."""

from collections.abc import Hashable
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from lipgate_edge.avatar import EXPRESSIONS, AvatarState
from lipgate_models.array_types import FloatArray

if TYPE_CHECKING:  # the render loop imports this module, and shows its first frame before playback is loaded
    from lipgate_edge.playback import PlaybackPosition, SpeechStream

CAPTION_HOLD_S = 1.5  # how long the caption and the expression remain after a stream has been played
THINKING_DELAY_S = 0.4  # a stream that has been open for this long without starting shows as `thinking`
REQUESTED_STATE_DURATION_S = 30.0


class DisplayState(NamedTuple):
    """Everything that determines a frame, apart from idle animation."""

    speech_motion: FloatArray | None = None
    state: AvatarState = "away"
    expression: str = "neutral"
    caption: str = ""
    caption_elapsed_s: float = 0.0
    disconnected: bool = True
    can_render_ahead: bool = False  # the audio of the next frames has arrived
    gaze_target: tuple[float, float] = (0.0, 0.0)  # see `Life.set_gaze_target`


class DisplayStateTracker:
    """Selects the state by precedence: speaking, listening, thinking, a requested state, away, idle."""

    def __init__(self) -> None:
        self.is_disconnected = True
        self.is_listening = False
        self.current_speech: SpeechStream | None = None
        self._open_times: dict[Hashable, float] = {}  # by stream ID, for streams that have not started
        self._requested_state: AvatarState = "idle"
        self._requested_expression = ""
        self._request_expiry_time = -inf
        self._captioned_speech: SpeechStream | None = None
        self._caption_expiry_time = 0.0
        self._caption_elapsed_s = 0.0

    def request_state(
        self, state: AvatarState, expression: str, now: float, duration_s: float = REQUESTED_STATE_DURATION_S
    ) -> None:
        """Show `state` and `expression` for `duration_s`. Speech that starts ends the state, but not the expression."""
        self._requested_state = state
        self._requested_expression = expression
        self._request_expiry_time = now + duration_s

    def handle_stream_opened(self, speech: SpeechStream, now: float) -> None:
        self._open_times[speech.id] = now

    def handle_stream_started(self, speech: SpeechStream) -> None:
        self._open_times.pop(speech.id, None)
        self.current_speech = speech
        self._requested_state = "idle"
        self._captioned_speech = speech
        self._caption_expiry_time = inf
        self._caption_elapsed_s = 0.0

    def handle_stream_finished(self, speech: SpeechStream, was_played: bool, now: float) -> None:
        self._open_times.pop(speech.id, None)
        if speech is self.current_speech:
            self.current_speech = None
            self._caption_expiry_time = now + CAPTION_HOLD_S if was_played else now

    def get_display_state(self, position: PlaybackPosition | None, now: float) -> DisplayState:
        """Return the display state without its speech motion and gaze target. An unknown expression is `neutral`."""
        has_request = now < self._request_expiry_time
        expression = self._requested_expression if has_request else ""
        caption = ""
        if self._captioned_speech and now < self._caption_expiry_time:
            caption = self._captioned_speech.caption
            expression = self._captioned_speech.expression or expression
            if position and position.speech is self._captioned_speech:
                self._caption_elapsed_s = position.offset_s
        return DisplayState(
            state=self._select_state(self._requested_state if has_request else "idle", now),
            expression=expression if expression in EXPRESSIONS else "neutral",
            caption=caption,
            caption_elapsed_s=self._caption_elapsed_s,
            disconnected=self.is_disconnected,
        )

    def _select_state(self, requested_state: AvatarState, now: float) -> AvatarState:
        if self.current_speech:
            return "speaking"
        if self.is_listening:
            return "listening"
        if any(now - open_time > THINKING_DELAY_S for open_time in self._open_times.values()):
            return "thinking"
        if requested_state == "idle" and self.is_disconnected:
            return "away"
        return requested_state
