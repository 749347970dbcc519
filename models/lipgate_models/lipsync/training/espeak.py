"""Synthetic speech in many languages, with exact phone times, from the eSpeak NG library."""

import ctypes
import ctypes.util
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import soxr

from lipgate_errors import ResourceError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipsync.training.clips import Alignment, LabelledClip, label_clip
from lipgate_models.lipsync.training.phones import PHONE_INDICES, STOPS, convert_ipa_symbol

# For each voice, the onsets and rhymes of its made-up words. Mandarin counts several times.
_LATIN = "p b m p b m f v t d n k g s l r h j w ch sh z".split(), "a e i o u a e i o u an en am im ar ol us ü ö".split()
_FINALS = "a o e i u ai ei ao ou an en ang eng ong ian iao ing uo uan".split()
_PINYIN = "b p m b p m f d t n l g k h j q x zh ch sh r z c s y w".split(), [f + t for f in _FINALS for t in "1234"]
_CYRILLIC = list("пбмпбмфвтднкгслршжчз"), "а е и о у ы я ом ан ил".split()
_VOICES = [
    *[(voice, _LATIN) for voice in "de es fr it pt nl pl tr sv fi id sw cs hu ro vi en-us".split()],
    *[("cmn-latn-pinyin", _PINYIN)] * 8,
    ("ru", _CYRILLIC),
    ("hi", (list("पबमपबमफवतदनकगसलरशचजह"), ["", *"ािीुूेैो"])),
    ("ar", (list("بمبمفتدنكسلرشجهخ"), list("اوي"))),
    ("ja", ([""], list("ぱぴぷぺぽばびぶべぼまみむめもかきくけこたてとなにのさしすらりわよん"))),
]
_VARIANTS = "m1 m2 m3 m4 m5 m6 m7 f1 f2 f3 f4 f5 klatt klatt2 klatt3 Annie Andy steph linda".split()
_SYNCHRONOUS, _IPA_EVENTS, _DONT_EXIT, _UTF8, _PHONEME, _SPEED, _PITCH = 2, 3, 0x8000, 1, 7, 1, 3


class _Event(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("text", ctypes.c_int * 3),
        ("milliseconds", ctypes.c_int),
        ("sample", ctypes.c_int),
        ("user", ctypes.c_void_p),
        ("symbol", ctypes.c_char * 8),
    )


@cache
def _load_library() -> tuple[ctypes.CDLL, int]:
    name = ctypes.util.find_library("espeak-ng")
    if not name:
        raise ResourceError("training needs eSpeak NG: install the espeak-ng package")
    library = ctypes.CDLL(name)
    return library, library.espeak_Initialize(_SYNCHRONOUS, 0, None, _IPA_EVENTS | _DONT_EXIT)


def synthesise_text(text: str, voice: str = "en-us", speed: int = 170, pitch: int = 50) -> tuple[FloatArray, Alignment]:
    library, rate = _load_library()
    chunks, marks = [np.zeros(1, np.int16)], []

    def receive(samples: Any, count: int, events: Any) -> int:
        if count > 0:
            chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        for event in events:
            if not event.type:
                break
            if event.type == _PHONEME:
                marks.append((event.milliseconds / 1000, event.symbol.decode(errors="ignore")))
        return 0

    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event))
    callback = signature(receive)
    library.espeak_SetSynthCallback(callback)
    if library.espeak_SetVoiceByName(voice.encode()):
        raise ResourceError(f"eSpeak NG has no voice {voice}: install its full data package")
    library.espeak_SetParameter(_SPEED, speed, 0)
    library.espeak_SetParameter(_PITCH, pitch, 0)
    library.espeak_Synth(text.encode(), ctypes.c_size_t(0), 0, 0, 0, _UTF8, None, None)
    audio = soxr.resample(np.concatenate(chunks) / np.float32(32768), rate, SAMPLE_RATE)
    return audio, _build_alignment(marks, audio)


def _build_alignment(marks: list[tuple[float, str]], audio: FloatArray) -> Alignment:
    starts, phones = [0.0], ["SIL"]
    for start, symbol in marks:
        phone = convert_ipa_symbol(symbol) if symbol else "SIL"
        if phone is None:  # a modifier, which belongs to the phone before
            continue
        if PHONE_INDICES[phone] in STOPS:  # eSpeak marks the burst, but the closure is the quiet before it
            earliest = max(start - 0.07, starts[-1] + 0.02)
            while start - 0.01 >= earliest and _is_quiet(audio, start - 0.01):
                start -= 0.01
        starts.append(start)
        phones.append(phone)
    return list(zip(starts, [*starts[1:], len(audio) / SAMPLE_RATE], phones, strict=True))


def _is_quiet(audio: FloatArray, t: float) -> bool:
    return bool(np.abs(audio[round(t * SAMPLE_RATE) :][: SAMPLE_RATE // 100]).max(initial=0) < 0.02)


def synthesise_sentences(count: int, seed: int = 0) -> Iterator[LabelledClip]:
    """Sentences of made-up words and numbers, so that no language's word list is learnt."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        voice, (onsets, rhymes) = _VOICES[index % len(_VOICES)]
        words = ["".join(rng.choice(onsets) + rng.choice(rhymes) for _ in range(rng.integers(1, 4))) for _ in range(8)]
        words.insert(rng.integers(8), str(rng.integers(200)))
        text, variant = " ".join(words) + rng.choice(list(".?!")), rng.choice(_VARIANTS)
        audio, alignment = synthesise_text(text, f"{voice}+{variant}", *rng.integers((130, 25), (210, 80)).tolist())
        yield label_clip(f"{voice}/{index}", audio, alignment)
