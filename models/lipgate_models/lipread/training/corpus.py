"""The GRID corpus: sentences with their word timings, their split, and their mouth crops, which are cached."""

import csv
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.io.atomic import open_atomic
from lipgate_models.lipread.mouth_crops import MouthClip, extract_mouth_clip
from lipgate_models.media import read_audio, video_frames
from lipgate_models.tracker import FaceTracker

_TRAINING_SPEAKER = "s1"
_HASH_BUCKET_COUNT = 20
_HELD_OUT_SPLITS_BY_BUCKET = {0: "test", 10: "test", 1: "validation"}
_HELD_OUT_NOISE_PREFIX = "3-"
_get_tracker = cache(FaceTracker)


class TimedText(NamedTuple):
    """A word or a phone."""

    start: float  # seconds
    end: float
    text: str


@dataclass
class GridSentence:
    video_path: Path
    cache_path: Path
    words: list[TimedText]  # the corpus has timings for the training speaker only
    text: str

    @property
    def split(self) -> str:
        """`training`, `validation` or `test` for the training speaker; otherwise the speaker's name."""
        speaker = self.video_path.parent.name
        if speaker != _TRAINING_SPEAKER:
            return speaker
        bucket = zlib.crc32(self.video_path.stem.encode()) % _HASH_BUCKET_COUNT
        return _HELD_OUT_SPLITS_BY_BUCKET.get(bucket, "training")

    @cached_property
    def clip(self) -> MouthClip:
        if not self.cache_path.exists():
            self.cache_clip(extract_mouth_clip(video_frames(self.video_path), _get_tracker()))
        with np.load(self.cache_path) as arrays:
            return MouthClip(arrays["pictures"].astype(np.float32), float(arrays["start"]))

    @cached_property
    def audio(self) -> FloatArray:
        return read_audio(self.video_path, resample=SAMPLE_RATE)[0]

    def cache_clip(self, clip: MouthClip) -> None:
        with open_atomic(self.cache_path) as file:
            np.savez(file, pictures=clip.images.round().astype(np.uint8), start=clip.start_time)


def load_timings(tsv_path: Path) -> dict[str, list[TimedText]]:
    """Return each clip's timed words or phones. A clip without timings has an empty list."""
    timings = defaultdict(list)
    for clip_name, start, end, text in _read_tsv_rows(tsv_path):
        timings[clip_name].append(TimedText(float(start), float(end), text))
    return timings


def load_sentences(data_directory: Path, work_directory: Path) -> dict[str, list[GridSentence]]:
    """Return the sentences by `GridSentence.split`."""
    timings = load_timings(data_directory / "grid/words.tsv")
    sentences = defaultdict(list)
    for clip_name, text in _read_tsv_rows(data_directory / "grid/text.tsv"):
        video_path = data_directory / f"grid/{clip_name}.mp4"
        sentence = GridSentence(video_path, work_directory / f"mouths/{clip_name}.npz", timings[clip_name], text)
        sentences[sentence.split].append(sentence)
    return sentences


def load_noises(data_directory: Path, *, held_out: bool) -> list[FloatArray]:
    """A third of the recordings is held out."""
    return [
        read_audio(path, resample=SAMPLE_RATE)[0]
        for path in sorted(data_directory.glob("noise/*/*.opus"))
        if path.name.startswith(_HELD_OUT_NOISE_PREFIX) == held_out
    ]


def _read_tsv_rows(path: Path) -> list[list[str]]:
    """Return the rows after the header."""
    return list(csv.reader(path.read_text().splitlines(), delimiter="\t"))[1:]
