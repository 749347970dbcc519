"""Trains, prunes and fine-tunes the visual encoder, then trains the audio encoder and the DHMMs."""

import copy
from pathlib import Path

import torch
from torch.nn import functional
from tqdm import trange

from lipgate_models.lipread.dhmm import fit_dhmm
from lipgate_models.lipread.training.batches import AudioSampler, SentenceSampler, VideoSampler
from lipgate_models.lipread.training.corpus import GridSentence, load_noises, load_sentences
from lipgate_models.lipread.training.network import EncoderNetwork, count_multiplications
from lipgate_models.lipread.vocabulary import VOCABULARIES
from lipgate_models.training.muon import MuonOptimiser, compute_learning_rate
from lipgate_models.training.slimming import compute_scale_threshold, compute_sparsity_penalty, prune_channels

DEFAULT_STEP_COUNT = 700  # for the dense visual encoder; the other stages are multiples of it
MAX_COST_FRACTION = 0.3  # of the dense encoder's multiplications, including the BiLSTM's
_FINE_TUNING_STEP_RATIO = 10
_AUDIO_STEP_RATIO = 1.5
_MAX_PRUNED_LAYER_FRACTION = 2 / 3  # the last layers have small scales, so a global threshold alone would empty them
_LABEL_SMOOTHING = 0.05
_REST_DURATION_S = 0.25


def train_lip_readers(
    data_directory: Path, work_directory: Path, output_directory: Path, step_count: int = DEFAULT_STEP_COUNT
) -> None:
    sentences = load_sentences(data_directory, work_directory)["training"]
    output_directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    dense_network = EncoderNetwork(is_visual=True)
    train_encoder(dense_network, VideoSampler(sentences), step_count, sparsity_weight=2e-3)
    dense_network.save_checkpoint(work_directory / "dense.npz")

    pruned_network = make_pruned_copy(dense_network, find_pruning_threshold(dense_network, MAX_COST_FRACTION))
    train_encoder(pruned_network, VideoSampler(sentences, seed=1), round(_FINE_TUNING_STEP_RATIO * step_count))
    pruned_network.save_checkpoint(work_directory / "pruned.npz")
    pruned_network.export_weights(output_directory)

    audio_network = EncoderNetwork(is_visual=False)
    audio_sampler = AudioSampler(sentences, load_noises(data_directory, held_out=False))
    train_encoder(audio_network, audio_sampler, round(_AUDIO_STEP_RATIO * step_count))
    audio_network.export_weights(output_directory)

    _train_dhmms(sentences, output_directory)


def train_encoder(
    network: EncoderNetwork,
    sampler: SentenceSampler,
    step_count: int,
    peak_rate: float = 6e-3,
    sparsity_weight: float = 0.0,
) -> None:
    """Train on whole sentences and on single words, and leave `network` in evaluation mode."""
    optimiser = MuonOptimiser(network.train(), weight_decay=0.1)
    progress = trange(step_count, desc="visual" if network.is_visual else "audio", mininterval=20)
    for step in progress:
        frames, labels, word_frame_indices, snr_bels = sampler.sample_batch()
        features = network.front_end(frames.flatten(0, 1))
        sentence_logits = network(features.unflatten(0, labels.shape)).flatten(0, 1)
        word_logits = network(features[word_frame_indices]).flatten(0, 1)
        word_labels = labels.flatten()[word_frame_indices.flatten()]
        loss = functional.cross_entropy(sentence_logits[:, :-1], labels.flatten(), label_smoothing=_LABEL_SMOOTHING)
        loss += 0.5 * functional.cross_entropy(word_logits[:, :-1], word_labels, label_smoothing=_LABEL_SMOOTHING)
        progress.set_postfix(loss=loss.item(), refresh=False)
        if snr_bels is not None:
            loss += 0.2 * functional.smooth_l1_loss(sentence_logits[:, -1], snr_bels.flatten())
            loss += 0.2 * functional.smooth_l1_loss(
                word_logits[:, -1], snr_bels.flatten()[word_frame_indices.flatten()]
            )
        if sparsity_weight:
            loss += sparsity_weight * compute_sparsity_penalty(network.channel_groups)
        loss.backward()
        optimiser.step(compute_learning_rate(peak_rate, step, step_count))
    network.eval()


def make_pruned_copy(dense_network: EncoderNetwork, min_scale: float) -> EncoderNetwork:
    network = copy.deepcopy(dense_network)
    for group in network.channel_groups:
        prune_channels([group], min(min_scale, compute_scale_threshold([group], _MAX_PRUNED_LAYER_FRACTION)))
    return network


def find_pruning_threshold(dense_network: EncoderNetwork, max_cost_fraction: float) -> float:
    """Return the lowest scale threshold that leaves at most `max_cost_fraction` of the multiplications."""
    max_cost = max_cost_fraction * count_multiplications(dense_network)
    thresholds = (compute_scale_threshold(dense_network.channel_groups, percent / 100) for percent in range(101))
    return next(
        threshold
        for threshold in thresholds
        if count_multiplications(make_pruned_copy(dense_network, threshold)) <= max_cost
    )


def _train_dhmms(sentences: list[GridSentence], output_directory: Path) -> None:
    word_clips = []
    leading_rests = []
    trailing_rests = []
    for sentence in sentences:
        word_clips += [(word.text, sentence.clip.slice_time(word.start, word.end)) for word in sentence.words]
        start = sentence.words[0].start
        end = sentence.words[-1].end
        leading_rests.append(sentence.clip.slice_time(start - _REST_DURATION_S, start))
        trailing_rests.append(sentence.clip.slice_time(end, end + _REST_DURATION_S))
    rest_clips = (leading_rests + trailing_rests)[::4]
    for vocabulary_name, grammar in VOCABULARIES.items():
        words = [word for slot in grammar for word in slot]
        clips_by_word = [[clip.images for text, clip in word_clips if text == word and len(clip)] for word in words]
        filler_clips = rest_clips + [clip for text, clip in word_clips[::13] if text not in words]
        model = fit_dhmm(clips_by_word, [clip.images for clip in filler_clips if len(clip)])
        model.save(output_directory / f"dhmm-{vocabulary_name}.npz")
