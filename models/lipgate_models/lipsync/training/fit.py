"""The training loop."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import spectra
from lipgate_models.dsp.spectra import HOP_SAMPLES
from lipgate_models.lipsync.engine import DELAY_STEPS
from lipgate_models.lipsync.training.augment import SceneGenerator
from lipgate_models.lipsync.training.clips import Label, LabelledClip
from lipgate_models.lipsync.training.loss import compute_loss
from lipgate_models.lipsync.training.network import (
    MEL_BAND_COUNT,
    WINDOW_SAMPLES,
    LipSyncNetwork,
    NetworkOutputs,
    apply_gates,
    make_initial_state,
)
from lipgate_models.lipsync.training.phones import PHONES, SILENCE
from lipgate_models.lipsync.training.teacher import CoarticulationTeacher
from lipgate_models.training import slimming
from lipgate_models.training.muon import MuonOptimiser

BATCH_SIZE = 32
SCENE_STEPS = 128


def fit_network(
    network: LipSyncNetwork,
    teacher: CoarticulationTeacher,
    scenes: SceneGenerator,
    steps: range,
    rate: Callable[[int], float],
    sparsity: float = 0,
) -> Iterator[tuple[int, float]]:
    """Takes the steps, yielding each one's number and loss."""
    optimiser, state = MuonOptimiser(network, weight_decay=0.1), make_initial_state(BATCH_SIZE)
    for step in steps:
        mel, labels = map(torch.from_numpy, scenes.make_batch(BATCH_SIZE, SCENE_STEPS))
        # Half the scenes go on from the last one's memory and a level of their own, as in an endless stream.
        is_continued = torch.rand(BATCH_SIZE, 1) < 0.5
        level = is_continued * mel.sum(-1).amax(0)[:, None] * 10 ** (3.5 * torch.rand(BATCH_SIZE, 1) - 2)
        outputs, state = network.train()(mel, level, state * is_continued)
        batch_loss = compute_loss(outputs, labels, teacher)
        (batch_loss + sparsity * slimming.compute_sparsity_penalty(network.get_channel_groups())).backward()
        optimiser.step(rate(step))
        yield step, batch_loss.item()


@torch.no_grad()
def select_best_labelled(network: LipSyncNetwork, clips: list[LabelledClip], fraction: float) -> list[LabelledClip]:
    """That share of the clips whose phones the network most agrees with. The rest are often misaligned."""

    def compute_phone_loss(clip: LabelledClip) -> float:
        logits = run_network(network, clip.audio).phones[:, : len(PHONES)]
        phone_indices = torch.from_numpy(clip.labels[::2, Label.PHONE][: len(logits)]).long()
        return float(
            torch.nn.functional.cross_entropy(logits, phone_indices, reduction="sum") / (phone_indices != SILENCE).sum()
        )

    return sorted(clips, key=compute_phone_loss)[: math.ceil(len(clips) * fraction)]


@torch.no_grad()
def run_network(network: LipSyncNetwork, audio: FloatArray) -> NetworkOutputs:
    """The network's outputs for each frame of one 16 kHz sound."""
    starts = np.arange(2 * (len(audio) // (2 * HOP_SAMPLES) + DELAY_STEPS)) * HOP_SAMPLES
    power = spectra.compute_power_spectra(
        np.pad(audio, (WINDOW_SAMPLES - HOP_SAMPLES, 2 * HOP_SAMPLES * DELAY_STEPS)), starts, WINDOW_SAMPLES
    )
    mel = torch.from_numpy(power @ spectra.build_mel_filterbank(MEL_BAND_COUNT, WINDOW_SAMPLES)).reshape(
        -1, 1, 2 * MEL_BAND_COUNT
    )
    outputs, _ = network.eval()(mel, torch.zeros(1, 1), make_initial_state(1))
    return NetworkOutputs(*(output[DELAY_STEPS:, 0] for output in outputs))


def predict_motion(network: LipSyncNetwork, audio: FloatArray) -> FloatArray:
    """What the exported network would give for this sound, except just after a bang."""
    return apply_gates(*run_network(network, audio)[:3]).numpy()
