"""The training data: acted speech (CREMA-D), read speech, noise, and faces (FER+)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import FloatArray, IndexArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.emotion.features import NOISE_CLASS_INDEX
from lipgate_models.emotion.geometry import MESH_INDICES, normalise_shapes
from lipgate_models.emotion.voice import VoiceFrames
from lipgate_models.media import read_audio

FOLD_COUNT = 5
READ_SPEECH_LABEL = NOISE_CLASS_INDEX + 1
_NO_FOLD = -1
_CREMA_CODES = ["NEU", "HAP", "SAD", "ANG", "FEA", "DIS"]  # in the order of EMOTIONS, like the next
_FER_CLASSES = ["neutral", "happiness", "sadness", "anger", "fear", "disgust", "surprise"]
_FILES_PER_READER = {"librispeech": 16, "speechocean": 3}
_HELD_OUT_NOISE_PREFIX = "3-"


class EmotionUtterance(NamedTuple):
    path: Path
    fold: int  # all the utterances of one actor are in one fold
    label: int
    inputs: FloatArray  # for the voice network; empty if no speech was detected
    statistics: FloatArray
    noise_floor: FloatArray  # mel power between the words, relative to that of the speech

    @property
    def has_speech(self) -> bool:
        return len(self.inputs) > 0


class FaceDataset(NamedTuple):
    shapes: FloatArray
    vote_fractions: FloatArray  # (faces, EMOTIONS), of the raters

    @property
    def labels(self) -> IndexArray:
        return np.asarray(self.vote_fractions.argmax(1))

    def select_faces(self, indices: IndexArray) -> FaceDataset:
        return FaceDataset(self.shapes[indices], self.vote_fractions[indices])


def load_acted_utterances(data_directory: Path) -> list[EmotionUtterance]:
    return [
        analyse_utterance(path, index % FOLD_COUNT, _CREMA_CODES.index(path.name.split("_")[2]), load_audio(path))
        for index, actor_directory in enumerate(_list_speakers(data_directory / "crema-d"))
        for path in sorted(actor_directory.iterdir())
    ]


def load_auxiliary_utterances(data_directory: Path) -> list[EmotionUtterance]:
    """Return the training subset of the noise recordings and the read speech."""
    noises = [
        analyse_utterance(path, _NO_FOLD, NOISE_CLASS_INDEX, load_audio(path, max_duration_s))
        for path in list_noise_files(data_directory, held_out=False)
        for max_duration_s in (5, 2)
    ]
    read_speech = [
        analyse_utterance(path, _NO_FOLD, READ_SPEECH_LABEL, load_audio(path, max_duration_s=5))
        for path in list_read_speech_files(data_directory, held_out=False)
    ]
    return noises + read_speech


def list_noise_files(data_directory: Path, *, held_out: bool) -> list[Path]:
    """A third of the recordings is held out."""
    paths = data_directory.glob("noise/*/*")
    return sorted(path for path in paths if path.name.startswith(_HELD_OUT_NOISE_PREFIX) == held_out)


def list_read_speech_files(data_directory: Path, *, held_out: bool) -> list[Path]:
    """A fifth of the readers is held out."""
    return [
        path
        for corpus_name, file_count in _FILES_PER_READER.items()
        for index, reader_directory in enumerate(_list_speakers(data_directory / corpus_name))
        if (index % FOLD_COUNT == 0) == held_out
        for path in sorted(reader_directory.iterdir())[:file_count]
    ]


def load_audio(path: Path, max_duration_s: int = 60) -> FloatArray:
    return read_audio(path, resample=SAMPLE_RATE)[0][: max_duration_s * SAMPLE_RATE]


def analyse_utterance(path: Path, fold: int, label: int, audio: FloatArray) -> EmotionUtterance:
    voice = VoiceFrames.from_audio(audio)
    if not (speech := voice.remove_silence()):
        empty = np.zeros(0, np.float32)
        return EmotionUtterance(path, fold, label, empty, empty, empty)
    noise_floor = (np.quantile(voice.mel_power, 0.15, 0) / speech.mel_power.mean()).astype(np.float32)
    return EmotionUtterance(
        path, fold, label, speech.compute_network_inputs(), speech.compute_statistics(), noise_floor
    )


def load_faces(data_directory: Path, *, held_out: bool) -> FaceDataset:
    with np.load(data_directory / "ferplus/geometry.npz") as arrays:
        is_selected = arrays["is_test"] == held_out
        stored_mesh_indices = arrays["mesh_index"].tolist()
        stored_classes = arrays["classes"].tolist()
        points = arrays["points"][is_selected][:, [stored_mesh_indices.index(index) for index in MESH_INDICES]]
        votes = arrays["votes"][is_selected][:, [stored_classes.index(name) for name in _FER_CLASSES]]
    vote_fractions = (votes / votes.sum(1, keepdims=True)).astype(np.float32)
    return FaceDataset(normalise_shapes(points.astype(np.float32)), vote_fractions)


def _list_speakers(corpus_directory: Path) -> list[Path]:
    return sorted(path for path in corpus_directory.iterdir() if path.is_dir())
