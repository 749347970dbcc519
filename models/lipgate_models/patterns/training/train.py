"""Clusters faces into FAP patterns, and teaches a network to tell them from speech."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import prosody
from lipgate_models.face import faps
from lipgate_models.io.inference import get_model_file
from lipgate_models.lipsync.training import corpus, validation
from lipgate_models.lipsync.training.augment import ClipSampler, SceneGenerator
from lipgate_models.lipsync.training.loss import compute_targets
from lipgate_models.lipsync.training.teacher import CoarticulationTeacher
from lipgate_models.patterns.engine import CONTEXT_FRAMES, KEY_FRAME_LAG_FRAMES
from lipgate_models.patterns.features import FEATURE_COUNT, PatternFeatureExtractor
from lipgate_models.patterns.training import isodata
from lipgate_models.rig import SPEECH_CHANNEL_COUNT, Channel
from lipgate_models.training import export
from lipgate_models.training.muon import MuonOptimiser, compute_learning_rate

DEFAULT_STEP_COUNT = 5000
_SCENE_FRAMES = 400
_BATCH_SIZE = 512
_LIPS_FIRST = np.where([name.startswith(("lower_t_mid", "raise_b_mid")) for name in faps.NAMES], 2, 1)
_UNIT = (_LIPS_FIRST / 1024).astype(np.float32)  # FAPs to distances in which clusters are found


class PatternBlend(nn.Module):
    """The blend of the likely patterns, in FAPs. Unlikely ones are left out, so that silence is exactly at rest."""

    def __init__(self, patterns: FloatArray) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(patterns.T.copy()), requires_grad=False)

    def forward(self, logits: Tensor) -> Tensor:
        odds = logits.softmax(-1)
        likely = (odds - 0.1 * odds.amax(-1, keepdim=True)).relu()
        return functional.linear(likely / likely.sum(-1, keepdim=True), self.weight)


def train_patterns(
    speech_corpus: corpus.SpeechCorpus,
    model_path: Path,
    step_count: int = DEFAULT_STEP_COUNT,
    report: Callable[[str], None] = print,
) -> None:
    torch.manual_seed(0)
    teacher = CoarticulationTeacher.fit_to_clips(speech_corpus.training["grid"], step_count)
    sources = (
        ClipSampler(speech_corpus.training, corpus.SPEECH_FRACTIONS),
        ClipSampler(speech_corpus.training, corpus.NOISE_FRACTIONS),
    )
    scenes = SceneGenerator(*sources, seed=0, window=prosody.WINDOW_SAMPLES)
    features, faces = map(
        np.stack, zip(*(_make_example(scenes, teacher) for _ in range(step_count // 2 + 8)), strict=True)
    )
    patterns = _find_patterns(faces.reshape(-1, len(faps.NAMES)), report)
    chosen = np.stack([isodata.assign_clusters(scene, patterns)[0] for scene in faces])
    stacked = sliding_window_view(features, CONTEXT_FRAMES, 1).swapaxes(2, 3)

    classifier = nn.Sequential(
        nn.Linear(CONTEXT_FRAMES * FEATURE_COUNT, 256),
        nn.ReLU(),
        nn.Linear(256, 192),
        nn.ReLU(),
        nn.Linear(192, len(patterns)),
    )
    optimiser, rng = MuonOptimiser(classifier, weight_decay=0.02), np.random.default_rng(0)
    for step in range(step_count):
        scene, start = rng.integers(stacked.shape[:2], size=(_BATCH_SIZE, 2)).T
        logits = classifier(torch.from_numpy(stacked[scene, start]).flatten(1))
        functional.cross_entropy(
            logits, torch.from_numpy(chosen[scene, start + CONTEXT_FRAMES - KEY_FRAME_LAG_FRAMES]).long()
        ).backward()
        optimiser.step(compute_learning_rate(3e-3, step, step_count))

    blend = PatternBlend(patterns / _UNIT)
    whole, example = nn.Sequential(classifier, blend), [torch.zeros(1, CONTEXT_FRAMES * FEATURE_COUNT)]
    export.export_litert(
        whole, example, get_model_file(model_path, ".tflite"), int8=True, float_module_name="PatternBlend"
    )
    export.export_onnx(whole, example, get_model_file(model_path, ".onnx"), float_weights=[blend.weight])
    animator = validation.load_animator(model_path, "patterns")
    report(f"held out: {validation.validate_model(animator, speech_corpus.validation)}")


def _make_example(scenes: SceneGenerator, teacher: CoarticulationTeacher) -> tuple[FloatArray, FloatArray]:
    power, labels = scenes.make_scene(_SCENE_FRAMES)
    target, speaking, _ = compute_targets(torch.from_numpy(labels)[None], teacher)
    motion = np.zeros((_SCENE_FRAMES, len(Channel)), np.float32)
    motion[:, :SPEECH_CHANNEL_COUNT] = target[0] * speaking[0, :, None]
    motion[:, Channel.BLINK] = -0.4 * motion[:, Channel.BROW]  # the lids follow the brows
    return PatternFeatureExtractor().extract_features(power), faps.compute_faps(motion) * _UNIT


def _find_patterns(faces: FloatArray, report: Callable[[str], None]) -> FloatArray:
    """Return the rest pose and the ISODATA centres whose settings best reconstruct held-out faces."""
    moving = faces[np.abs(faces).max(1) > 0.1]
    training_rows, validation_rows = np.array_split(moving[:: len(moving) // 40000 + 1], 2)
    tried = []
    for split, merge in product((0.06, 0.1, 0.15), (0.15, 0.3)):
        settings = isodata.IsodataSettings(split_above=split, merge_below=merge)
        centres = isodata.find_clusters(training_rows, settings)
        tried.append((isodata.assign_clusters(validation_rows, centres)[1], settings, centres))
    error, settings, centres = min(tried, key=lambda attempt: attempt[0])
    report(f"{len(centres)} patterns, squared error {error:.3f}, from {settings}")
    return np.concatenate([np.zeros_like(centres[:1]), centres])
