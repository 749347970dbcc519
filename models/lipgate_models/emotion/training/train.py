"""Trains a network and a forest for each modality.

Each is trained twice: without a held-out fold, on which the calibration exponent is fitted, and then on all the data.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lipgate_models.array_types import FloatArray
from lipgate_models.emotion.features import FACE_NETWORK_FILENAME, VOICE_NETWORK_FILENAME, split_windows
from lipgate_models.emotion.forest import RandomForest, fit_calibration_exponent, fit_forest
from lipgate_models.emotion.recogniser import EMOTIONS, FORESTS_FILENAME, Modality, pack_model
from lipgate_models.emotion.training import corpus
from lipgate_models.emotion.training.corpus import FOLD_COUNT, EmotionUtterance, FaceDataset
from lipgate_models.emotion.training.networks import train_face_network, train_voice_network
from lipgate_models.training.export import export_litert

DEFAULT_STEP_COUNT = 2500  # for each voice network; a face network takes a third as many
CALIBRATION_FOLD = 0
_INFERENCE_BATCH_SIZE = 64


def train_emotion(data_directory: Path, output_directory: Path, step_count: int = DEFAULT_STEP_COUNT) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    forests = {
        Modality.VOICE: _build_voice_model(data_directory, output_directory, step_count),
        Modality.FACE: _build_face_model(data_directory, output_directory, step_count // 3 + 1),
    }
    (output_directory / FORESTS_FILENAME).write_bytes(pack_model(EMOTIONS, forests))


def train_voice_classifier(
    acted: Sequence[EmotionUtterance], auxiliary: Sequence[EmotionUtterance], step_count: int
) -> tuple[nn.Module, RandomForest]:
    """Only the network is trained on the `auxiliary` utterances."""
    network = train_voice_network([*acted, *(item for item in auxiliary if item.has_speech)], step_count)
    features = compute_voice_features(network, acted)
    labels = np.array([utterance.label for utterance in acted])
    return network, fit_forest(features, labels, len(EMOTIONS), tree_count=150, min_leaf_size=8)


@torch.no_grad()
def compute_voice_features(network: nn.Module, utterances: Sequence[EmotionUtterance]) -> FloatArray:
    mean_outputs: list[FloatArray] = []
    for batch in batched(utterances, _INFERENCE_BATCH_SIZE, strict=False):
        window_sets = [split_windows(utterance.inputs) for utterance in batch]
        output_sets = network(torch.tensor(np.concatenate(window_sets))).split(list(map(len, window_sets)))
        mean_outputs += [outputs.mean(0).numpy() for outputs in output_sets]
    return np.hstack([mean_outputs, [utterance.statistics for utterance in utterances]])


def _build_voice_model(data_directory: Path, output_directory: Path, step_count: int) -> RandomForest:
    """Export the network and return the calibrated forest."""
    acted = [utterance for utterance in corpus.load_acted_utterances(data_directory) if utterance.has_speech]
    auxiliary = corpus.load_auxiliary_utterances(data_directory)
    training = [utterance for utterance in acted if utterance.fold != CALIBRATION_FOLD]
    held_out = [utterance for utterance in acted if utterance.fold == CALIBRATION_FOLD]
    network, forest = train_voice_classifier(training, auxiliary, step_count)
    vote_fractions = forest.compute_vote_fractions(compute_voice_features(network, held_out))
    exponent = fit_calibration_exponent(vote_fractions, np.array([utterance.label for utterance in held_out]))

    network, forest = train_voice_classifier(acted, auxiliary, step_count)
    example_input = torch.tensor(split_windows(acted[0].inputs)[:1])
    export_litert(network, [example_input], output_directory / VOICE_NETWORK_FILENAME, int8=True)
    return replace(forest, calibration_exponent=exponent)


def _build_face_model(data_directory: Path, output_directory: Path, step_count: int) -> RandomForest:
    """Export the network and return the calibrated forest."""
    faces = corpus.load_faces(data_directory, held_out=False)
    folds = np.arange(len(faces.shapes)) % FOLD_COUNT
    training = faces.select_faces(np.flatnonzero(folds != CALIBRATION_FOLD))
    held_out = faces.select_faces(np.flatnonzero(folds == CALIBRATION_FOLD))
    network, forest = _train_face_classifier(training, step_count)
    vote_fractions = forest.compute_vote_fractions(_compute_face_features(network, held_out))
    exponent = fit_calibration_exponent(vote_fractions, held_out.labels)

    network, forest = _train_face_classifier(faces, step_count)
    export_litert(network, [torch.tensor(faces.shapes[:1])], output_directory / FACE_NETWORK_FILENAME, int8=False)
    return replace(forest, calibration_exponent=exponent)


def _train_face_classifier(faces: FaceDataset, step_count: int) -> tuple[nn.Module, RandomForest]:
    network = train_face_network(faces, step_count)
    return network, fit_forest(_compute_face_features(network, faces), faces.labels, len(EMOTIONS), min_leaf_size=30)


@torch.no_grad()
def _compute_face_features(network: nn.Module, faces: FaceDataset) -> FloatArray:
    return np.asarray(network(torch.tensor(faces.shapes)).numpy())
