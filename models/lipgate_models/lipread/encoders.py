"""The int8 visual and audio encoders. Each is a per-frame front end, followed by a BiLSTM."""

from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.io.inference import InferenceModel
from lipgate_models.lipread.decoding import GrammarSlot, Hypothesis, decode_sentence, log_softmax
from lipgate_models.lipread.vocabulary import SILENCE_CLASS, STATES_PER_WORD, WORDS, Grammar

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
_LOG_TRANSITIONS = np.log(np.array([[[1, 1, 0.03], [1e-30, 1, 1], [1e-30, 1e-30, 1]]], np.float32))
_LOG_INITIAL = np.log(np.array([1, 0.05, 0.002], np.float32))
_LOG_ODDS_BIAS = 3.0  # the network was trained on words in sentences, and underrates an isolated word


class EncoderFilenames(NamedTuple):
    front_end: str
    lstm_step: str


VISUAL_FILENAMES = EncoderFilenames("eye.tflite", "eye-memory.tflite")
AUDIO_FILENAMES = EncoderFilenames("ear.tflite", "ear-memory.tflite")


class EncoderOutput(NamedTuple):
    """Each array has one row for each frame."""

    features: FloatArray  # the front end's features, followed by their deltas
    hidden_states: FloatArray  # of both directions of the BiLSTM
    logits: FloatArray  # of each word state and silence; the last column is the SNR estimate, in bels

    @property
    def snr_db(self) -> float:
        """The audio encoder's estimate of the signal-to-noise ratio."""
        return 10 * float(self.logits[:, -1].mean())


def decode_logits(logits: FloatArray, grammar: Grammar) -> Hypothesis:
    """Decode `EncoderOutput.logits`. Silence and the words outside `grammar` form the filler model."""
    log_probabilities = log_softmax(logits[:, :-1])
    emissions = log_probabilities[:, :SILENCE_CLASS].reshape(len(logits), -1, STATES_PER_WORD)
    slot_word_indices = [[WORDS.index(word) for word in slot] for slot in grammar]
    other_words = np.delete(emissions, np.concatenate(slot_word_indices), axis=1).reshape(len(logits), -1)
    filler = np.logaddexp.reduce(np.c_[other_words, log_probabilities[:, SILENCE_CLASS]], axis=1)
    slots = [GrammarSlot(emissions[:, indices], _LOG_TRANSITIONS, _LOG_INITIAL) for indices in slot_word_indices]
    word_scores, log_odds = decode_sentence(slots, filler)
    return Hypothesis(word_scores, log_odds + _LOG_ODDS_BIAS)


class SequenceEncoder:
    def __init__(self, filenames: EncoderFilenames, weights_directory: Path = WEIGHTS_DIRECTORY) -> None:
        self._front_end = InferenceModel(weights_directory / filenames.front_end)
        self._lstm_step = InferenceModel(weights_directory / filenames.lstm_step)

    def encode_frames(self, frames: FloatArray) -> EncoderOutput:
        static_features = np.concatenate([self._front_end(frame[None])[0] for frame in frames])
        padded = np.concatenate([static_features[:1], static_features, static_features[-1:]])
        features = np.c_[static_features, padded[2:] - padded[:-2]]
        # Each step runs both directions. Each of its two rows holds the hidden state, the cell state and the logits.
        state = np.zeros(self._lstm_step.input_shapes[1], np.float32)
        state_size = state.shape[1]
        step_outputs = []
        for step_inputs in np.stack([features, features[::-1]], 1):
            step_outputs.append(self._lstm_step(step_inputs, state)[0])
            state = np.ascontiguousarray(step_outputs[-1][:, :state_size])
        outputs = np.array(step_outputs)
        forward = outputs[:, 0]
        backward = outputs[::-1, 1]
        hidden_states = np.c_[forward[:, : state_size // 2], backward[:, : state_size // 2]]
        return EncoderOutput(features, hidden_states, forward[:, state_size:] + backward[:, state_size:])


class VisualEncoder(SequenceEncoder):
    """Averages the outputs for the images and for their mirror images."""

    def __init__(self, weights_directory: Path = WEIGHTS_DIRECTORY) -> None:
        super().__init__(VISUAL_FILENAMES, weights_directory)

    @override
    def encode_frames(self, frames: FloatArray) -> EncoderOutput:
        original = super().encode_frames(frames)
        mirrored = super().encode_frames(np.ascontiguousarray(frames[..., ::-1]))
        return EncoderOutput(*((first + second) / 2 for first, second in zip(original, mirrored, strict=True)))
