"""Reassembles microphone chunks into utterances. No I/O."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lipgate_link.protocol.messages import BYTES_PER_SAMPLE, MicrophoneChunk

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_UTTERANCE_DURATION_S = 120
UTTERANCE_TIMEOUT_S = 2.0  # completes an utterance whose last chunk was lost


@dataclass(frozen=True)
class Utterance:
    """The audio that one appliance recorded between two pauses. Lost chunks are replaced by silence."""

    appliance: str
    rate: int
    pcm: bytes = field(repr=False)

    @property
    def samples(self) -> NDArray[np.int16]:
        import numpy as np

        return np.frombuffer(self.pcm, "<i2")


@dataclass
class _PartialUtterance:
    utterance_id: int
    sample_rate: int = 0
    updated_at: float = 0.0
    pcm: bytearray = field(default_factory=bytearray)


class UtteranceAssembler:
    """Holds at most one incomplete utterance for each appliance. Both methods return the completed utterances."""

    def __init__(self) -> None:
        self._partials: dict[str, _PartialUtterance] = {}

    def add_chunk(self, chunk: MicrophoneChunk, now: float) -> list[Utterance]:
        completed = []
        previous = self._partials.get(chunk.peer)
        if previous and previous.utterance_id != chunk.utterance_id:
            completed += self._complete_utterance(chunk.peer)
        partial = self._partials.setdefault(chunk.peer, _PartialUtterance(chunk.utterance_id))
        partial.sample_rate = chunk.sample_rate
        partial.updated_at = now
        if chunk.sample_offset < MAX_UTTERANCE_DURATION_S * chunk.sample_rate:
            byte_offset = chunk.sample_offset * BYTES_PER_SAMPLE
            partial.pcm.extend(bytes(max(0, byte_offset - len(partial.pcm))))
            partial.pcm[byte_offset : byte_offset + len(chunk.pcm)] = chunk.pcm
        if chunk.is_last:
            completed += self._complete_utterance(chunk.peer)
        return completed

    def poll(self, now: float) -> list[Utterance]:
        expired = [name for name, partial in self._partials.items() if now - partial.updated_at > UTTERANCE_TIMEOUT_S]
        return [utterance for name in expired for utterance in self._complete_utterance(name)]

    def _complete_utterance(self, appliance_name: str) -> list[Utterance]:
        partial = self._partials.pop(appliance_name)
        return [Utterance(appliance_name, partial.sample_rate, bytes(partial.pcm))] if partial.pcm else []
