"""A user's enrolled words. The file stores the examples themselves, so it stays valid when the networks change."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.io.archive import open_archive, pack_archive
from lipgate_models.lipread.audio_features import AUDIO_FEATURE_SIZE, compute_mel_power
from lipgate_models.lipread.mouth_crops import CROP_SIDE_PX, FPS, MouthClip
from lipgate_models.lipread.segmentation import is_still, trim_rest

ARCHIVE_KIND = "lip reading"
_MAX_EXAMPLE_DURATION_S = 5.0


@dataclass(frozen=True)
class WordExample:
    word: str
    images: FloatArray
    mel_power: FloatArray  # one row for each image; all 0 without audio

    @classmethod
    def from_clip(
        cls, word: str, clip: MouthClip, audio: FloatArray | None = None, source_name: str = "the clip"
    ) -> Self:
        """Raises `InputError`, naming `source_name`, if the clip has no face, no movement or too long a movement."""
        if not len(clip):
            raise InputError(f"{source_name} shows no face; record it again from the front, or remove it")
        if is_still(clip):
            raise InputError(f"{source_name} shows lips that do not move; record it again, or remove it")
        clip = trim_rest(clip)
        if len(clip) > _MAX_EXAMPLE_DURATION_S * FPS:
            raise InputError(
                f"{source_name} shows lips that move for over {_MAX_EXAMPLE_DURATION_S:g} s; "
                "trim it to one word or short phrase"
            )
        if audio is None:
            audio = np.zeros(1, np.float32)
        return cls(word, clip.images, compute_mel_power(audio, clip.start_time, len(clip)))


def pack_examples(examples: list[WordExample]) -> bytes:
    arrays = {
        "words": [example.word for example in examples],
        "lengths": [len(example.images) for example in examples],
        "pictures": np.concatenate([example.images for example in examples]).round().astype(np.uint8),
        "sound": np.concatenate([example.mel_power for example in examples]),
    }
    return pack_archive(ARCHIVE_KIND, arrays)


def load_examples(path: Path) -> list[WordExample]:
    with open_archive(ARCHIVE_KIND, path) as arrays:
        frame_count = arrays["lengths"].sum()
        boundaries = np.cumsum(arrays["lengths"])[:-1]
        images = arrays["pictures"].astype(np.float32).reshape(frame_count, CROP_SIDE_PX, CROP_SIDE_PX)
        mel_power = arrays["sound"].astype(np.float32).reshape(frame_count, AUDIO_FEATURE_SIZE)
        words = map(str, arrays["words"])
        return list(map(WordExample, words, np.split(images, boundaries), np.split(mel_power, boundaries), strict=True))
