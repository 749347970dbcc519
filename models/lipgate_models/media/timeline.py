"""Alignment of decoded audio with its timestamps.

FFmpeg's `aresample=async` filter does the same, but it holds the silence of a whole gap in memory.
"""

MAX_GAP_S = 3600
_JITTER_TOLERANCE_S = 0.04  # Matroska rounds to milliseconds, and a browser's recorder uses the wall clock.


class AudioTimeline:
    """Compares each frame's timestamp with the duration of the audio before it.

    `origin_s` is the timestamp of time 0 in a file with video, and None in one without, which starts at its first frame
    and loses no samples to an overlap. With `has_discontinuities`, a jump over `MAX_GAP_S` starts a new time base.
    """

    def __init__(self, origin_s: float | None, has_discontinuities: bool) -> None:
        self.position_s = 0.0  # the duration so far, with corrections
        self._origin_s = origin_s
        self._has_video = origin_s is not None
        self._has_discontinuities = has_discontinuities
        self._previous_timestamp_s: float | None = None

    def add_frame(self, timestamp_s: float | None, duration_s: float) -> float:
        """Return the seconds of silence to insert before the frame or, if negative, of audio to drop from its start."""
        correction_s = 0.0 if timestamp_s is None else self._compute_correction_s(timestamp_s)
        correction_s = max(correction_s, -duration_s)
        self.position_s += correction_s + duration_s
        return correction_s

    def _compute_correction_s(self, timestamp_s: float) -> float:
        previous_timestamp_s = self._previous_timestamp_s
        self._previous_timestamp_s = timestamp_s
        if self._origin_s is None:
            self._origin_s = timestamp_s - self.position_s
        error_s = timestamp_s - self._origin_s - self.position_s
        if previous_timestamp_s is None and error_s > 0:
            return error_s
        if abs(error_s) <= _JITTER_TOLERANCE_S:
            return 0.0
        has_restarted = previous_timestamp_s is not None and timestamp_s < previous_timestamp_s
        if has_restarted or (self._has_discontinuities and error_s > MAX_GAP_S):
            self._origin_s += error_s  # Concatenated files each have their own time base.
            return 0.0
        return error_s if error_s > 0 or self._has_video else 0.0
