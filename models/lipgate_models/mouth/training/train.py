"""Trains the mouth generator: a conditional GAN that is pruned, fine-tuned and stored as int8."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from lipgate_errors import InputError
from lipgate_models.io.inference import InferenceModel
from lipgate_models.mouth.patch import INPUT_CHANNEL_COUNT, PATCH_X, PATCH_Y, build_generator_input
from lipgate_models.mouth.training.examples import MouthExample, extract_examples
from lipgate_models.portrait.tracked_video import compute_cache_key, read_face_images, split_dataset
from lipgate_models.tracker import FaceTracker
from lipgate_models.training.export import export_litert
from lipgate_models.training.gan import (
    GanBatch,
    GanTrainer,
    PatchDiscriminator,
    get_checkpoint_paths,
    make_channel_group,
    make_conv_block,
)
from lipgate_models.training.memory_format import set_memory_format
from lipgate_models.training.slimming import compute_scale_threshold, prune_channels

DEFAULT_STEP_COUNT = 6000
_BATCH_SIZE = 16
_PRUNED_FRACTION = 0.35
_MAX_VALIDATION_COUNT = 1000
_MIN_WIDE_GAP = 0.1  # eye distances
_LOSS_SCALE = 3


def train_mouth(
    video_paths: Sequence[Path],
    output_path: Path,
    *,
    step_count: int = DEFAULT_STEP_COUNT,
    landmarker: Path | None = None,
    work_directory: Path | None = None,
) -> dict[str, float]:
    """Write the generator to `output_path` (.tflite), and return its size and held-out error at each stage.

    `work_directory` caches face tracks and checkpoints, so that an interrupted run can resume.
    """
    if output_path.suffix != ".tflite":
        raise InputError(f"cannot write {output_path}: the generator's filename must end in .tflite")
    tracker = FaceTracker(landmarker=landmarker)
    training, held_out = (_load_examples(paths, tracker, work_directory) for paths in split_dataset(video_paths))
    if not training or not held_out:
        raise InputError("too few open mouths to train on: give two or more videos of a speaking face")
    torch.manual_seed(0)
    generator = _build_generator()
    set_memory_format(generator, torch.channels_last)
    conv_indices = [index for index, layer in enumerate(generator) if isinstance(layer, nn.Conv2d)]
    groups = [make_channel_group(generator[start:end], generator[end]) for start, end in pairwise(conv_indices)]
    sampling_weights = torch.tensor([_compute_sampling_weight(example) for example in training])
    held_out_inputs, held_out_masks, held_out_targets = _collate_examples(
        held_out[:: len(held_out) // _MAX_VALIDATION_COUNT + 1]
    )

    def generate_batch() -> GanBatch:
        indices = torch.multinomial(sampling_weights, _BATCH_SIZE, replacement=True).tolist()
        inputs, masks, targets = _collate_examples([training[index] for index in indices])
        return GanBatch(masks, _to_perceptual(generator(inputs), masks), _to_perceptual(targets, masks))

    def compute_error(outputs: Tensor) -> float:
        difference = _to_perceptual(outputs - held_out_targets, held_out_masks) / _LOSS_SCALE
        return float(difference.square().sum() / held_out_masks.square().sum())

    @torch.no_grad()
    def evaluate_stage(stage: str) -> dict[str, float]:
        weight_count = sum(weight.numel() for weight in generator.parameters())
        return {f"{stage}_weights": weight_count, f"{stage}_error": compute_error(generator(held_out_inputs))}

    trainer = GanTrainer(generator, PatchDiscriminator(in_channels=3), generate_batch)
    run_name = f"mouth-{compute_cache_key(video_paths, tracker)}-{step_count}"
    dense_checkpoint, pruned_checkpoint = get_checkpoint_paths(work_directory, run_name)
    dense_steps = step_count // 2
    trainer.run_stage(dense_steps, 4e-3, adversarial_weight=0.04, sparse_groups=groups, checkpoint=dense_checkpoint)
    metrics = evaluate_stage("dense")
    prune_channels(groups, compute_scale_threshold(groups, _PRUNED_FRACTION))
    trainer.run_stage(step_count - dense_steps, 2e-3, adversarial_weight=0.08, checkpoint=pruned_checkpoint)
    metrics |= evaluate_stage("slim")

    set_memory_format(generator, torch.contiguous_format)
    export_litert(generator, [held_out_inputs[:1]], output_path, int8=True)
    int8_model = InferenceModel(output_path)
    int8_outputs = torch.tensor(np.concatenate([int8_model(inputs[None])[0] for inputs in held_out_inputs.numpy()]))
    int8_metrics = {"int8_bytes": output_path.stat().st_size, "int8_error": compute_error(int8_outputs)}
    return metrics | int8_metrics | {"examples": len(training)}


def _load_examples(
    video_paths: Sequence[Path], tracker: FaceTracker, cache_directory: Path | None
) -> list[MouthExample]:
    return [
        example
        for path in tqdm(video_paths, "reading", disable=None, leave=False)
        for example in extract_examples(list(read_face_images(path, tracker, cache_directory)))
    ]


def _build_generator() -> nn.Sequential:
    return nn.Sequential(
        *make_conv_block(INPUT_CHANNEL_COUNT, 64, kernel_size=1),
        *make_conv_block(64, 48),
        *make_conv_block(48, 24),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        *make_conv_block(24, 16),
        nn.Conv2d(16, 2, 3, padding=1),
    )


def _compute_sampling_weight(example: MouthExample) -> float:
    """Wide mouths with separated teeth are rare in speech, but the most visible."""
    gap = example.geometry.gap
    boost = 6 * max(example.teeth.separation, 0) ** 2 if gap > _MIN_WIDE_GAP else 0
    return float(gap**1.5 * (1 + boost))


def _collate_examples(examples: Sequence[MouthExample]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the generator's inputs, masks of the opening with a margin of lip, and the target materials."""
    inputs = [build_generator_input(example.geometry, example.teeth) for example in examples]
    masks = [
        np.clip((example.geometry.compute_gaps(PATCH_X) / 2 - np.abs(PATCH_Y)) / 0.02 + 2, 0, 1) for example in examples
    ]
    targets = [example.materials for example in examples]
    return torch.tensor(np.array(inputs)), torch.tensor(np.array(masks))[:, None], torch.tensor(np.array(targets))


def _to_perceptual(materials: Tensor, masks: Tensor) -> Tensor:
    """Convert to masked luma and, with a much lower weight, chroma."""
    tooth, flesh = materials.unbind(1)
    return _LOSS_SCALE * masks * torch.stack([tooth + 0.7 * flesh, 0.4 * flesh], 1)
