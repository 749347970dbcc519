"""The base class of frame outputs, and the JSON encoding of a frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import IO, override

import msgspec
import numpy as np

from lipgate_edge.streaming.frame_scheduler import TimedFrame
from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.face import blendshapes, faps, landmarks, visemes
from lipgate_models.rig import Channel

_DECIMAL_PLACES = 4
_CHANNEL_NAMES = [channel.name.lower() for channel in Channel]


class FrameOutput(ABC):
    @abstractmethod
    def send_frame(self, timed_frame: TimedFrame) -> None: ...

    def poll(self) -> bool:
        """Called at least 50 times a second, also between utterances. Return False to end the stream."""
        return True


class JsonLinesOutput(FrameOutput):
    def __init__(self, file: IO[bytes], fields: Sequence[str]) -> None:
        self._file = file
        self._fields = fields

    @override
    def send_frame(self, timed_frame: TimedFrame) -> None:
        self._file.write(encode_json_frame(timed_frame, self._fields) + b"\n")
        self._file.flush()


def _round_values(values: FloatArray) -> list[float]:
    rounded: list[float] = (values.astype(np.float64).round(_DECIMAL_PLACES) + 0.0).tolist()  # -0.0 + 0.0 is 0.0
    return rounded


def _label_values(names: Sequence[str], values: FloatArray) -> dict[str, float]:
    return dict(zip(names, _round_values(values), strict=True))


FIELD_ENCODERS: dict[str, Callable[[FloatArray], object]] = {
    "jaw": lambda motion: round(float(motion[Channel.JAW]), _DECIMAL_PLACES),
    "visemes": lambda motion: _label_values(visemes.NAMES, visemes.compute_weights(motion)),
    "blendshapes": lambda motion: _label_values(blendshapes.NAMES, blendshapes.compute_weights(motion)),
    "landmarks": lambda motion: _round_values(landmarks.compute_landmarks(motion)),
    "faps": lambda motion: _label_values(faps.NAMES, faps.compute_faps(motion).round()),
    "rig": lambda motion: _label_values(_CHANNEL_NAMES, motion),
}


def parse_fields(text: str) -> list[str]:
    """Parse the comma-separated value of --fields. Raises InputError for a name that is not in FIELD_ENCODERS."""
    fields = text.lower().replace(",", " ").split()
    for field in fields:
        if field not in FIELD_ENCODERS:
            raise InputError(f"unknown field {field!r} in --fields: choose from {', '.join(FIELD_ENCODERS)}")
    return fields


def encode_json_frame(timed_frame: TimedFrame, fields: Sequence[str]) -> bytes:
    frame, is_speaking = timed_frame
    values = {field: FIELD_ENCODERS[field](frame.motion) for field in fields}
    return msgspec.json.encode({"t": round(frame.t, _DECIMAL_PLACES), "speaking": is_speaking, **values})
