"""Trains the network wide with sparse scales, prunes it, trains it further, and quantises it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lipgate_models.lipsync.training import corpus, validation, weights
from lipgate_models.lipsync.training.augment import ClipSampler, SceneGenerator
from lipgate_models.lipsync.training.clips import LabelledClip
from lipgate_models.lipsync.training.fit import fit_network, predict_motion, run_network, select_best_labelled
from lipgate_models.lipsync.training.network import LipSyncNetwork, apply_gates
from lipgate_models.lipsync.training.teacher import CoarticulationTeacher
from lipgate_models.rig import SPEECH_CHANNEL_COUNT
from lipgate_models.training import slimming
from lipgate_models.training.muon import compute_learning_rate

DEFAULT_STEP_COUNT = 7500
WIDE_STEP_FRACTION = 0.3  # of the steps
PRUNED_FRACTION = 0.4  # of each layer's channels
MAX_FALSE_CLOSURE_RATE = 0.09  # of held-out t, d, n, k and g, on which the lips may meet; int8 adds half a point
_PEAK_LEARNING_RATE = 3.5e-3
_SPARSITY = 6e-4
_CHECKPOINT_INTERVAL_STEPS = 250


def train_network(
    speech_corpus: corpus.SpeechCorpus,
    work_directory: Path,
    model_path: Path,
    step_count: int = DEFAULT_STEP_COUNT,
    report: Callable[[str], None] = print,
) -> None:
    """Checkpoints go to `work_directory`, and a run that was stopped goes on from the last. So do the float models."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    def train_stage(
        name: str, count: int, sparsity: float, network: LipSyncNetwork, teacher: CoarticulationTeacher
    ) -> LipSyncNetwork:
        checkpoints = sorted(work_directory.glob(f"{name}-of-{count}-at-??????.npz"))
        first_step = int(checkpoints[-1].stem[-6:]) if checkpoints else 0
        if checkpoints:
            network, _ = weights.load_checkpoint(checkpoints[-1])
        sources = (
            ClipSampler(speech_corpus.training, corpus.SPEECH_FRACTIONS),
            ClipSampler(speech_corpus.training, corpus.NOISE_FRACTIONS),
        )
        scenes, rate = (
            SceneGenerator(*sources, seed=count + first_step),
            partial(compute_learning_rate, _PEAK_LEARNING_RATE, step_count=count),
        )
        for step, loss in fit_network(network, teacher, scenes, range(first_step, count), rate, sparsity):
            if (step + 1) % _CHECKPOINT_INTERVAL_STEPS == 0 or step + 1 == count:
                weights.save_checkpoint(network, teacher, work_directory / f"{name}-of-{count}-at-{step + 1:06}")
                report(f"{name}: step {step + 1} of {count}, loss {loss:.3f}")
        _tune_closures(network, speech_corpus.validation["librispeech"])
        report(
            f"{name}, held out: {validation.validate_model(partial(predict_motion, network), speech_corpus.validation)}"
        )
        weights.export_network(network, work_directory / name, int8=False)
        return network

    teacher, wide_steps = (
        CoarticulationTeacher.fit_to_clips(speech_corpus.training["grid"], step_count),
        int(step_count * WIDE_STEP_FRACTION),
    )
    network = train_stage("float", wide_steps, _SPARSITY, LipSyncNetwork(), teacher)
    for source in ("speechocean", "crema-d"):
        speech_corpus.training[source] = select_best_labelled(network, speech_corpus.training[source], 0.8)
    for (
        group
    ) in network.get_channel_groups():  # one threshold for all would starve the first layer, whose scales are smallest
        slimming.prune_channels([group], slimming.compute_scale_threshold([group], PRUNED_FRACTION), multiple=8)
    report(f"channels left: {[group.norm.num_features for group in network.get_channel_groups()]}")
    network = train_stage("pruned", step_count - wide_steps, 0, network, teacher)
    weights.save_checkpoint(network, teacher, model_path)
    weights.export_network(network, model_path)
    report(
        f"int8, held out: {validation.validate_model(validation.load_animator(model_path), speech_corpus.validation)}"
    )


@torch.no_grad()
def _tune_closures(network: LipSyncNetwork, held_out: list[LabelledClip]) -> None:
    """Makes the lips as eager to meet as `MAX_FALSE_CLOSURE_RATE` allows."""
    audio, labels = validation.concatenate_clips(held_out)
    shape, closure, speaking, _ = run_network(network, audio)

    def exceeds_false_closure_rate(bias: float) -> bool:
        return (
            validation.score_closures(apply_gates(shape, closure + bias, speaking).numpy(), labels)["false closed"]
            > MAX_FALSE_CLOSURE_RATE
        )

    network.face.bias[SPEECH_CHANNEL_COUNT] += next(
        (bias for bias in np.arange(1.5, -1, -0.05) if not exceeds_false_closure_rate(bias)), -1
    )
