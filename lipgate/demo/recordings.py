"""The audio that the demo's senders play."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from lipgate_link.pcm import encode_pcm
from lipgate_models.media import MediaLocation, read_audio

SAMPLE_RATE_HZ = 24000
RECORDINGS_DIRECTORY = Path(__file__).parent / "lines"


class Announcement(NamedTuple):
    pcm: bytes  # mono, 16-bit, at SAMPLE_RATE_HZ
    caption: str


def read_announcement(location: MediaLocation, caption: str, max_duration_s: float | None = None) -> Announcement:
    samples, _ = read_audio(location, resample=SAMPLE_RATE_HZ, max_duration_s=max_duration_s)
    return Announcement(encode_pcm(samples.clip(-1, 1)), caption)


def load_announcements() -> dict[str, Announcement]:
    """Return the shipped recordings by name."""
    captions = tomllib.loads((RECORDINGS_DIRECTORY / "captions.toml").read_text("utf-8"))
    return {
        name: read_announcement(RECORDINGS_DIRECTORY / f"{name}.opus", caption) for name, caption in captions.items()
    }
