"""The byte stream under a media reader: a path, standard input or an open file, seekable or not."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray

type MediaLocation = str | os.PathLike[str] | IO[bytes]

BLOCK_SAMPLES = 1 << 16  # per channel
_SPOOL_BUFFER_BYTES = 1 << 20


class MediaError(InputError):
    """An unusable media file. The message names the file and the cause."""


class NoAudioTrackError(MediaError):
    """A valid media file without an audio track."""


class NoVideoTrackError(MediaError):
    """A valid media file without a video track. Cover art is not one."""


class AudioBlock(NamedTuple):
    samples: FloatArray  # (channels, samples), not empty
    sample_rate: int
    channel_names: tuple[str, ...]  # FFmpeg's, such as "FL"; any other string for an unlabelled channel


@dataclass
class AudioTrack:
    sample_rate: int  # at the start; concatenated files may differ
    duration_s: float | None  # as the header declares it
    blocks: Iterator[AudioBlock]


class MediaSource:
    """A binary stream with lookahead. It hides the file name from FFmpeg, so only the content selects the format."""

    def __init__(self, location: MediaLocation) -> None:
        self._file: IO[bytes]
        self._owns_file = False
        if location == "-":
            self.label = "standard input"
            # Unbuffered, because Python aborts at exit if a thread is still blocked on a buffered standard input.
            self._file = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        elif isinstance(location, str | os.PathLike):
            self.label = os.fspath(location)
            try:
                self._file = open(location, "rb", buffering=0)  # noqa: SIM115
            except OSError as error:
                raise type(error)(f"cannot read {self.label}: {error.strerror}") from None
            self._owns_file = True
        else:
            self.label = "the audio"
            self._file = location
        self._read_available = getattr(self._file, "read1", self._file.read)
        self._pushback = b""
        try:  # On Windows, seekable() is True for a pipe.
            self._is_seekable = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        except OSError, AttributeError:
            self._is_seekable = self._file.seekable()

    def make_error(self, cause: str, error_type: type[MediaError] = MediaError) -> MediaError:
        return error_type(f"{self.label} {cause}")

    def make_truncation_error(self, actual_s: float, declared_s: float) -> MediaError:
        return self.make_error(
            f"is truncated: it contains {actual_s:.2f} s of the {declared_s:.2f} s that it declares; copy it again"
        )

    def read(self, max_bytes: int) -> bytes:
        """Return the available bytes, blocking only for the first. An empty result means end of file."""
        if not self._pushback:
            return bytes(self._read_available(max_bytes))
        data = self._pushback[:max_bytes]
        self._pushback = self._pushback[max_bytes:]
        return data

    def read_fully(self, byte_count: int) -> bytes:
        """Return `byte_count` bytes, or fewer at end of file."""
        data = bytearray()
        while len(data) < byte_count and (chunk := self.read(byte_count - len(data))):
            data += chunk
        return bytes(data)

    def unread(self, data: bytes) -> None:
        """Push back `data`, which must be the bytes that were read last."""
        if self.seekable():
            self._file.seek(-len(data), io.SEEK_CUR)
        else:
            self._pushback = data + self._pushback

    def peek(self, byte_count: int) -> bytes:
        data = self.read_fully(byte_count)
        self.unread(data)
        return data

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Return the new position, or -1 (FFmpeg's convention) if a damaged file gives an invalid offset."""
        try:
            return self._file.seek(offset, whence)
        except OSError, ValueError:
            return -1

    def tell(self) -> int:
        return self._file.tell()

    def count_remaining_bytes(self) -> int:
        position = self.tell()
        end_position = self.seek(0, io.SEEK_END)
        self.seek(position)
        return end_position - position

    def spool_to_disk(self) -> None:
        """Make a pipe seekable by copying the rest of it to a temporary file."""
        import tempfile

        spool_file = tempfile.TemporaryFile()  # noqa: SIM115
        while data := self.read(_SPOOL_BUFFER_BYTES):
            spool_file.write(data)
        spool_file.seek(0)
        self.close()
        self._file = spool_file
        self._read_available = spool_file.read
        self._owns_file = True
        self._is_seekable = True

    def close(self) -> None:
        if self._owns_file:
            self._file.close()
