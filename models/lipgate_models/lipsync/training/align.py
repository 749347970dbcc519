"""Forced alignment of English speech with PocketSphinx."""

from collections import Counter

import numpy as np
from pocketsphinx import Decoder

from lipgate_models.array_types import FloatArray
from lipgate_models.lipsync.training import espeak
from lipgate_models.lipsync.training.clips import Alignment

_NEAREST_ENGLISH = {"X": "K", "UE": "UW"}


class PhoneAligner:
    def __init__(self) -> None:
        self._decoder = Decoder(lm=None, bestpath=False, loglevel="FATAL")

    def __call__(self, audio: FloatArray, text: str) -> Alignment | None:
        """The phones of `text` in `audio`, or None if they cannot be found there."""
        decoder = self._decoder
        try:
            for word in text.split():
                if decoder.lookup_word(word) is None:
                    phones = [phone for *_, phone in espeak.synthesise_text(word)[1] if phone != "SIL"]
                    decoder.add_word(word, " ".join(_NEAREST_ENGLISH.get(phone, phone) for phone in phones), False)
            decoder.set_align_text(text)
            _decode_utterance(decoder, audio)
            decoder.set_alignment()
            _decode_utterance(decoder, audio)
        except RuntimeError:
            return None
        # Its frames start, rather than centre, on their time.
        return [
            ((phone.start + 1) / 100, (phone.start + phone.duration + 1) / 100, phone.name)
            for word in decoder.get_alignment()
            for phone in word
        ]


def transcribe_sentence(readings: list[FloatArray]) -> str:
    """What many recordings of one sentence say: a few are recognised freely, then all vote among those guesses."""
    decoder = Decoder(fwdflat=False, maxhmmpf=3000, loglevel="FATAL")

    def count_hypotheses(recordings: list[FloatArray]) -> Counter[str]:
        return Counter(
            hypothesis.hypstr
            for audio in recordings
            if (hypothesis := _decode_utterance(decoder, audio).hyp()) and hypothesis.hypstr
        )

    if not (candidates := count_hypotheses(readings[:12])):
        return ""
    decoder.add_jsgf_string("vote", f"#JSGF V1.0; grammar vote; public <sentence> = {' | '.join(candidates)};")
    decoder.activate_search("vote")
    return (count_hypotheses(readings) + candidates).most_common(1)[0][0]


def _decode_utterance(decoder: Decoder, audio: FloatArray) -> Decoder:
    decoder.start_utt()
    decoder.process_raw((np.clip(audio, -1, 1) * 32767).astype(np.int16).tobytes(), full_utt=True)
    decoder.end_utt()
    return decoder
