"""One interface to both lip-reading engines, with audio-visual fusion."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipread.audio_features import compute_mel_power, normalise_mel_power
from lipgate_models.lipread.decoding import Hypothesis, log_softmax
from lipgate_models.lipread.dhmm import DhmmModel, fit_dhmm
from lipgate_models.lipread.dtw import TemplateMatcher
from lipgate_models.lipread.encoders import (
    AUDIO_FILENAMES,
    WEIGHTS_DIRECTORY,
    EncoderOutput,
    SequenceEncoder,
    VisualEncoder,
    decode_logits,
)
from lipgate_models.lipread.enrolment import WordExample, load_examples
from lipgate_models.lipread.mouth_crops import FPS, MouthClip, standardise_images
from lipgate_models.lipread.segmentation import is_still, trim_rest
from lipgate_models.lipread.vocabulary import VOCABULARIES, Grammar

ENGINES = ("network", "dhmm")
# Piecewise-linear functions, as (inputs, outputs).
_AUDIO_WEIGHT_BY_SNR_DB = ([-15.0, 0.0, 20.0], [0.0, 0.45, 0.75])
_CONFIDENCE_GAIN_BY_RECONSTRUCTION_ERROR = ([0.25, 0.35], [1.0, 0.25])  # the shipped weights know one speaker
_MAX_SILENT_MEL_POWER = 1e-12
_MIN_FACE_FRACTION = 0.8  # below this, the word may have been spoken while the face was not tracked
_MIN_FEASIBLE_LOG_ODDS = -1e8  # lower means that the clip has fewer frames than the grammar has slots


@dataclass(frozen=True)
class LipReading:
    text: str = ""  # empty if there is no face, or the lips do not move
    confidence: float = 0.0  # 0 to 1


class LipReader:
    """`words` is the name of a shipped vocabulary, the path of an enrolment file, or a list of enrolled examples."""

    def __init__(
        self,
        words: str | Path | list[WordExample] = "digits",
        engine: str = "network",
        weights_directory: Path = WEIGHTS_DIRECTORY,
    ) -> None:
        if engine not in ENGINES:
            raise InputError(f"unknown engine {engine!r}: choose {' or '.join(ENGINES)}")
        self._weights_directory = weights_directory
        self._examples_by_word: list[list[WordExample]] = []
        self._shipped_dhmm: DhmmModel | None = None
        self.grammar: Grammar
        if not isinstance(words, str):
            examples = load_examples(words) if isinstance(words, Path) else words
            vocabulary = sorted({example.word for example in examples})
            self.grammar = [vocabulary]
            self._examples_by_word = [[example for example in examples if example.word == word] for word in vocabulary]
        elif words in VOCABULARIES:
            self.grammar = VOCABULARIES[words]
            self._shipped_dhmm = DhmmModel.load(weights_directory / f"dhmm-{words}.npz")
        else:
            raise InputError(f"unknown vocabulary {words!r}: choose {' or '.join(VOCABULARIES)}")
        self._decode_images = self._build_network_engine() if engine == "network" else self._build_dhmm_engine()

    @property
    def supports_audio(self) -> bool:
        """False if some word was enrolled without audio."""
        return self._audio_decoder is not None

    def read_clip(self, clip: MouthClip, audio: FloatArray | None = None) -> LipReading:
        """`audio` (16 kHz, on the clip's timeline) is fused with the images, weighted by its estimated SNR."""
        reading = self._fuse_hypotheses(self._collect_hypotheses(clip, audio))
        if not (self._shipped_dhmm and len(clip)):
            return reading
        reconstruction_error = self._shipped_dhmm.compute_reconstruction_error(clip.images)
        gain = float(np.interp(reconstruction_error, *_CONFIDENCE_GAIN_BY_RECONSTRUCTION_ERROR))
        return LipReading(reading.text, gain * reading.confidence)

    def read_audio_only(self, clip: MouthClip, audio: FloatArray) -> LipReading:
        """Recognise the part of `audio` that `clip` spans, ignoring the images."""
        _, hypothesis = self._decode_audio(audio, clip)
        return self._fuse_hypotheses([(1, hypothesis)] if hypothesis else [])

    def _collect_hypotheses(self, clip: MouthClip, audio: FloatArray | None) -> list[tuple[float, Hypothesis]]:
        """Return the weight and the hypothesis of each usable modality."""
        face_fraction = clip.face_fraction
        is_well_tracked = face_fraction >= _MIN_FACE_FRACTION
        if len(self.grammar) == 1:
            clip = trim_rest(clip)
        visual = None if is_still(clip) else self._decode_images(clip.images)
        audio_weight, acoustic = self._decode_audio(audio, clip if len(clip) and is_well_tracked else None)
        if not (acoustic and audio_weight):
            return [(1, visual)] if visual else []
        if not visual:
            return [(audio_weight, acoustic)] if acoustic.log_odds > 0 else []
        if not is_well_tracked:
            audio_weight /= audio_weight + (1 - audio_weight) * face_fraction**2
        return [(1 - audio_weight, visual), (audio_weight, acoustic)]

    def _decode_audio(self, audio: FloatArray | None, clip: MouthClip | None) -> tuple[float, Hypothesis | None]:
        """Return the fusion weight and the hypothesis for the span of `clip`, or for all of `audio` without a clip."""
        if audio is None or not self._audio_decoder:
            return 0, None
        if clip:
            mel_power = compute_mel_power(audio, clip.start_time, len(clip))
        else:
            mel_power = compute_mel_power(audio, 0, len(audio) * FPS // SAMPLE_RATE + 1)
        if mel_power.max() <= _MAX_SILENT_MEL_POWER:
            return 0, None
        encoded = self._audio_encoder.encode_frames(normalise_mel_power(mel_power))
        return float(np.interp(encoded.snr_db, *_AUDIO_WEIGHT_BY_SNR_DB)), self._audio_decoder(encoded)

    def _fuse_hypotheses(self, hypotheses: list[tuple[float, Hypothesis]]) -> LipReading:
        log_odds = sum(weight * hypothesis.log_odds for weight, hypothesis in hypotheses)
        if not hypotheses or log_odds < _MIN_FEASIBLE_LOG_ODDS:
            return LipReading()
        confidence = float(1 + np.tanh(log_odds / 2)) / 2  # the logistic function, without overflow
        words = []
        for index, slot in enumerate(self.grammar):
            scores = log_softmax(
                np.sum([weight * hypothesis.word_scores[index] for weight, hypothesis in hypotheses], 0)
            )
            words.append(slot[scores.argmax()])
            confidence *= float(np.exp(scores.max()))
        return LipReading(" ".join(words), confidence)

    def _build_network_engine(self) -> Callable[[FloatArray], Hypothesis]:
        encoder = VisualEncoder(self._weights_directory)
        templates = [
            [standardise_images(example.images) for example in examples] for examples in self._examples_by_word
        ]
        decode_output = self._build_decoder(encoder, templates)
        return lambda images: decode_output(encoder.encode_frames(standardise_images(images)))

    def _build_dhmm_engine(self) -> Callable[[FloatArray], Hypothesis]:
        clips_by_word = [[example.images for example in examples] for examples in self._examples_by_word]
        model = self._shipped_dhmm or fit_dhmm(clips_by_word)
        words = [word for slot in self.grammar for word in slot]
        slot_word_indices = [[words.index(word) for word in slot] for slot in self.grammar]
        return lambda images: model.decode_images(images, slot_word_indices)

    @cached_property
    def _audio_encoder(self) -> SequenceEncoder:
        return SequenceEncoder(AUDIO_FILENAMES, self._weights_directory)

    @cached_property
    def _audio_decoder(self) -> Callable[[EncoderOutput], Hypothesis] | None:
        templates = [
            [
                normalise_mel_power(example.mel_power)
                for example in examples
                if example.mel_power.max() > _MAX_SILENT_MEL_POWER
            ]
            for examples in self._examples_by_word
        ]
        return self._build_decoder(self._audio_encoder, templates) if all(templates) else None

    def _build_decoder(
        self, encoder: SequenceEncoder, templates_by_word: list[list[FloatArray]]
    ) -> Callable[[EncoderOutput], Hypothesis]:
        """Enrolled words are matched against their templates; shipped words are decoded from the logits."""
        if templates_by_word:
            return TemplateMatcher(encoder, templates_by_word).match_word
        return lambda encoded: decode_logits(encoded.logits, self.grammar)
