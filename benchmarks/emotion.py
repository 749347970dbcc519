"""Emotion recognition on held-out speakers: unweighted average recall, calibration error and confusion matrices."""

import argparse
import csv
import json
import time
from pathlib import Path

import numpy as np

from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.emotion import EMOTIONS, EmotionRecogniser, VoiceFrames, forest
from lipgate_models.emotion.features import WEIGHTS_DIRECTORY, EmotionFeatureExtractor, is_noise
from lipgate_models.emotion.recogniser import fuse_probabilities
from lipgate_models.emotion.training import corpus
from lipgate_models.emotion.training.corpus import load_audio

RAVDESS_LABELS = ["neutral", "calm", "happy", "sad", "angry", "fear", "disgust", "surprise"]
RAVDESS_FOLD_COUNT = 6
RAVDESS_ACTORS_PER_FOLD = 4
DEVELOPMENT_ACTOR_COUNT = 8  # the first actors of RAVDESS, on whom the design was selected
CALIBRATION_BIN_COUNT = 10
MIN_CONFIDENT_PROBABILITY = 0.5


def to_percent(fraction: float) -> float:
    return round(100 * float(fraction), 1)


def compute_metrics(probabilities: np.ndarray, labels: np.ndarray) -> dict:
    """A row of zeros is an abstention, and counts as an error. The calibration error is class-balanced."""
    classes = range(labels.max() + 1)
    predictions = np.where(probabilities.any(1), probabilities.argmax(1), -1)
    confusion = np.array([[np.mean(predictions[labels == row] == column) for column in classes] for row in classes])
    confidences = probabilities.max(1)
    weights = forest.compute_balancing_weights(labels)
    bins = (confidences * CALIBRATION_BIN_COUNT).astype(int)
    bin_errors = np.bincount(bins, weights * (confidences - (predictions == labels)))
    return {
        "recall": to_percent(confusion.diagonal().mean()),
        "calibration_error": to_percent(np.abs(bin_errors).sum() / weights.sum()),
        "confusion": (100 * confusion).round().astype(int).tolist(),
    }


def classify_audio(recogniser: EmotionRecogniser, audio: np.ndarray) -> np.ndarray | None:
    return recogniser.classify_voice(VoiceFrames.from_audio(audio).remove_silence())


def measure_faces(data_directory: Path, recogniser: EmotionRecogniser) -> dict:
    faces = corpus.load_faces(data_directory, held_out=True)
    probabilities = np.concatenate([recogniser.classify_faces(shape[None]) for shape in faces.shapes])
    return compute_metrics(probabilities, faces.labels)


def measure_ravdess(data_directory: Path, weights_directory: Path, recogniser: EmotionRecogniser) -> dict:
    """Cross-validate, by actor, forests like a user's. The face features are the corpus's action units."""
    directory = data_directory / "ravdess"
    rows = list(csv.reader((directory / "action_units.tsv").read_text().splitlines(), delimiter="\t"))[1:]
    clip_names = [row[0] for row in rows]
    labels = np.array([int(name.split("-")[2]) - 1 for name in clip_names])
    actors = np.array([int(name.split("-")[6]) - 1 for name in clip_names])
    voices = [
        VoiceFrames.from_audio(load_audio(next((directory / name[-2:]).glob(f"{name}.*")))) for name in clip_names
    ]
    extractor = EmotionFeatureExtractor(weights_directory)
    features_by_modality = {
        "voice": np.array([extractor.extract_voice_features(voice.remove_silence() or voice) for voice in voices]),
        "face": np.array([row[1:] for row in rows], np.float32),
    }
    probabilities = {}
    for modality, features in features_by_modality.items():
        probabilities[modality] = np.zeros((len(rows), len(RAVDESS_LABELS)), np.float32)
        for fold in range(RAVDESS_FOLD_COUNT):
            is_held_out = actors // RAVDESS_ACTORS_PER_FOLD == fold
            model = forest.fit_forest(features[~is_held_out], labels[~is_held_out], len(RAVDESS_LABELS), tree_count=200)
            probabilities[modality][is_held_out] = model.predict_probabilities(features[is_held_out])
    fused = map(fuse_probabilities, probabilities["voice"], probabilities["face"], strict=True)
    probabilities["fused"] = np.array(list(fused))
    results = {modality: compute_metrics(values, labels) for modality, values in probabilities.items()}

    test_indices = np.flatnonzero((labels < RAVDESS_LABELS.index("surprise")) & (actors >= DEVELOPMENT_ACTOR_COUNT))
    outputs = [recogniser.classify_voice(voices[index].remove_silence()) for index in test_indices]
    shipped_probabilities = np.array([np.zeros(len(EMOTIONS)) if output is None else output for output in outputs])
    shipped_labels = [
        EMOTIONS.index(RAVDESS_LABELS[label].replace("calm", "neutral")) for label in labels[test_indices]
    ]
    return results | {"shipped voice": compute_metrics(shipped_probabilities, np.array(shipped_labels))}


def measure_read_speech(data_directory: Path, recogniser: EmotionRecogniser) -> dict:
    """Return how often unacted speech gets each label, and how often a confident one other than neutral."""
    paths = corpus.list_read_speech_files(data_directory, held_out=True)
    outputs = [classify_audio(recogniser, load_audio(path)) for path in paths]
    probabilities = np.array([output for output in outputs if output is not None])
    predictions = probabilities.argmax(1)
    masks = {emotion: predictions == index for index, emotion in enumerate(EMOTIONS)}
    masks["confident non-neutral"] = (probabilities.max(1) >= MIN_CONFIDENT_PROBABILITY) & ~masks["neutral"]
    return {name: to_percent(mask.sum() / len(paths)) for name, mask in masks.items()}


def measure_cost(data_directory: Path, weights_directory: Path, recogniser: EmotionRecogniser) -> dict:
    recordings = [load_audio(path) for path in sorted(data_directory.glob("crema-d/*/*"))[::100]]
    classify_audio(recogniser, recordings[0])  # loads the network
    start_time = time.process_time()
    for audio in recordings:
        classify_audio(recogniser, audio)
    cpu_time_s = time.process_time() - start_time
    duration_s = sum(map(len, recordings)) / SAMPLE_RATE
    noise_paths = corpus.list_noise_files(data_directory, held_out=True)
    false_accepts = [classify_audio(recogniser, load_audio(path)) is not None for path in noise_paths]
    return {
        "ms_per_second": round(1000 * cpu_time_s / duration_s, 2),
        "bytes": sum(path.stat().st_size for path in weights_directory.iterdir()),
        "noise_accepted_as_speech": to_percent(np.mean(false_accepts)),
    }


def apply_gain(audio: np.ndarray, gain_db: float) -> np.ndarray:
    """Scale `audio`, with the rounding and clipping of 16-bit samples."""
    return (audio * 10 ** (gain_db / 20) * 32768).round().clip(-32768, 32767) / 32768


def cross_validate_voice(data_directory: Path, step_count: int | None) -> dict:
    """Train the voice network and forest for each fold of CREMA-D. Gain changes are tested on a sixth of the clips."""
    from lipgate_models.emotion.training import train

    utterances = corpus.load_acted_utterances(data_directory)
    auxiliary = corpus.load_auxiliary_utterances(data_directory)
    subset = [utterances[index] for index in np.random.default_rng(0).permutation(len(utterances))[::6]]
    recordings = [load_audio(utterance.path) for utterance in subset]
    test_sets = {"all": utterances, "a sixth": subset}
    for gain_db in (-10, 10):
        test_sets[f"{gain_db:+} dB"] = [
            corpus.analyse_utterance(utterance.path, utterance.fold, utterance.label, apply_gain(audio, gain_db))
            for utterance, audio in zip(subset, recordings, strict=True)
        ]

    votes = {name: np.zeros((len(test_set), len(EMOTIONS)), np.float32) for name, test_set in test_sets.items()}
    for fold in range(corpus.FOLD_COUNT):
        training = [utterance for utterance in utterances if utterance.fold != fold and utterance.has_speech]
        network, model = train.train_voice_classifier(training, auxiliary, step_count or train.DEFAULT_STEP_COUNT)
        for name, test_set in test_sets.items():
            indices = [index for index, item in enumerate(test_set) if item.fold == fold and item.has_speech]
            features = train.compute_voice_features(network, [test_set[index] for index in indices])
            votes[name][indices] = model.compute_vote_fractions(features) * [[not is_noise(row)] for row in features]

    labels = {name: np.array([utterance.label for utterance in test_set]) for name, test_set in test_sets.items()}
    in_calibration_fold = np.array([utterance.fold == train.CALIBRATION_FOLD for utterance in utterances])
    has_prediction = votes["all"].any(1)
    is_calibration = in_calibration_fold & has_prediction
    exponent = float(forest.fit_calibration_exponent(votes["all"][is_calibration], labels["all"][is_calibration]))
    probabilities = {
        name: forest.calibrate_votes(fractions, exponent) * fractions.any(1)[:, None]
        for name, fractions in votes.items()
    }
    results = {name: compute_metrics(values, labels[name]) for name, values in probabilities.items()}
    results["without the first fold"] = compute_metrics(
        probabilities["all"][~in_calibration_fold], labels["all"][~in_calibration_fold]
    )
    return results | {"calibration_exponent": exponent, "no_speech_found": int((~has_prediction).sum())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the model card's corpora, and of ravdess/")
    parser.add_argument("--weights", type=Path, default=WEIGHTS_DIRECTORY)
    parser.add_argument("--folds", action="store_true", help="cross-validate on CREMA-D instead; needs torch")
    parser.add_argument("--steps", type=int, help="training steps for each fold")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.folds:
        results = cross_validate_voice(args.data, args.steps)
    else:
        recogniser = EmotionRecogniser(args.weights)
        results = {
            "cost": measure_cost(args.data, args.weights, recogniser),
            "FER+": measure_faces(args.data, recogniser),
            "read speech": measure_read_speech(args.data, recogniser),
        }
        for name, metrics in measure_ravdess(args.data, args.weights, recogniser).items():
            results[f"RAVDESS {name}"] = metrics
    print(json.dumps(results) if args.json else "\n".join(f"{name}: {value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
