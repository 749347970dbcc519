"""Trains a generator for one person's whole face on videos of that person."""

import math
import tempfile
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.io.atomic import check_overwrite
from lipgate_models.portrait.personal_generator import (
    CROP_SIZE,
    INPUT_CHANNEL_COUNT,
    METADATA_MEMBER,
    FaceAlignment,
    FaceRetoucher,
    PersonalAvatar,
    build_generator_input,
)
from lipgate_models.portrait.reenactment import TargetFrame, align_frame, compute_errors, select_photo_index
from lipgate_models.portrait.renderer import PortraitRenderer
from lipgate_models.portrait.tracked_video import FaceImage, compute_cache_key, read_face_images, split_dataset
from lipgate_models.portrait.training.network import TOTAL_STRIDE, FaceGenerator
from lipgate_models.tracker import FaceTracker, TrackedFace
from lipgate_models.tracker.face import LOWER_LIP, UPPER_LIP
from lipgate_models.tracker.opencv import crop_image
from lipgate_models.tracker.tracking import DEFAULT_MESH_SIDE_PX
from lipgate_models.training.export import export_litert
from lipgate_models.training.gan import GanBatch, GanTrainer, PatchDiscriminator, get_checkpoint_paths
from lipgate_models.training.memory_format import set_memory_format
from lipgate_models.training.slimming import compute_scale_threshold, prune_channels

DEFAULT_STEP_COUNT = 4000
_MAX_EXAMPLE_COUNT = 4000  # sampled evenly from all the videos; about 0.5 GB
_SEGMENT_FRAMES = 75  # consecutive frames on the same side of the training split
_BATCH_SIZE = 12
_PATCH_SIDE_PX = 56
_MOUTH_PATCH_PROBABILITY = 0.5
_PRUNED_FRACTION = 0.3
_TYPICAL_WIDE_GAP = 0.155  # the 99th percentile of a speaker's lip gap, in eye distances
_ERROR_NAMES = ["face_error_before", "mouth_error_before", "face_error_after", "mouth_error_after"]


class _ReenactedFrame(NamedTuple):
    rendered: RgbImage
    target: TargetFrame
    alignment: FaceAlignment


def train_avatar(
    video_paths: Sequence[Path],
    output_path: Path,
    *,
    step_count: int = DEFAULT_STEP_COUNT,
    landmarker: Path | None = None,
    work_directory: Path | None = None,
) -> dict[str, float]:
    """Write an avatar file to `output_path`, and return the held-out errors before and after retouching.

    `work_directory` caches face tracks and checkpoints, so that an interrupted run can resume.
    """
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise InputError(f"cannot write {output_path}: name a file in an existing directory")
    check_overwrite(output_path, METADATA_MEMBER, "an avatar")
    tracker = FaceTracker(landmarker=landmarker)
    with tempfile.TemporaryDirectory() as temporary_directory:
        photo, segments = _reenact_videos(video_paths, tracker, work_directory or Path(temporary_directory))
        training, held_out = (list(chain.from_iterable(subset)) for subset in split_dataset(segments))
        if not training or not held_out:
            raise InputError(
                f"too little training data: the face must appear in over {_SEGMENT_FRAMES} frames; record a minute"
            )
        run_name = f"avatar-{compute_cache_key(video_paths, tracker)}-{step_count}"
        generator = _train_generator(training, step_count, *get_checkpoint_paths(work_directory, run_name))
        example_input = torch.tensor(build_generator_input(training[0].rendered, training[0].target.points))[None]
        generator_path = Path(temporary_directory, "generator.tflite")
        export_litert(generator, [example_input], generator_path, int8=True)
        weights = generator_path.read_bytes()
    PersonalAvatar(photo.rgb, photo.face, weights).save(output_path)
    counts = {"frames": len(training), "held_out_frames": len(held_out), "generator_bytes": len(weights)}
    return _evaluate_generator(weights, held_out) | counts


def _evaluate_generator(weights: bytes, examples: Sequence[_ReenactedFrame]) -> dict[str, float]:
    alignments = {example.alignment for example in examples}
    retouchers = {alignment: FaceRetoucher(weights, alignment.face) for alignment in alignments}
    errors = []
    for rendered, target, alignment in examples:
        errors_before = compute_errors(rendered, target)
        retouchers[alignment].retouch_frame(rendered, target.points)
        errors.append([*errors_before, *compute_errors(rendered, target)])
    return dict(zip(_ERROR_NAMES, np.mean(errors, axis=0).tolist(), strict=True))


def _reenact_videos(
    video_paths: Sequence[Path], tracker: FaceTracker, cache_directory: Path
) -> tuple[FaceImage, list[list[_ReenactedFrame]]]:
    """Reenact each video from its best frame. Return the longest video's best frame, and segments of examples."""
    tracks = [
        [frame.face for frame in read_face_images(path, tracker, cache_directory)]
        for path in tqdm(video_paths, "tracking", disable=None)
    ]
    for path, track in zip(video_paths, tracks, strict=True):
        if not track:
            raise InputError(f"{path} shows no face: record one person, from the front")
    gaps = [face.lip_gap for track in tracks for face in track]
    closed_gap, wide_gap = np.percentile(gaps, [5, 99])
    gap_gain = 1.0
    if tracker.mesh_side_px == DEFAULT_MESH_SIDE_PX:
        gap_gain = float(np.clip(_TYPICAL_WIDE_GAP / max(wide_gap - closed_gap, 1e-3), 1, 2.5))
    frame_interval = math.ceil(len(gaps) / _MAX_EXAMPLE_COUNT)
    longest_track = max(tracks, key=len)

    segments: list[list[_ReenactedFrame]] = []
    for path, track in zip(video_paths, tracks, strict=True):
        best_frame = next(islice(read_face_images(path, tracker, cache_directory), select_photo_index(track), None))
        if track is longest_track:
            photo = best_frame
        alignment = FaceAlignment(best_frame.face)
        renderer = PortraitRenderer(crop_image(best_frame.rgb, alignment.crop_to_photo, CROP_SIZE), alignment.face)
        for index, (rgb, face) in enumerate(read_face_images(path, tracker, cache_directory)):
            if index % _SEGMENT_FRAMES == 0:
                segments.append([])
            if index % frame_interval == 0:
                frame = FaceImage(rgb, _scale_lip_gap(face, gap_gain, closed_gap))
                target = align_frame(frame, alignment.face, renderer)
                segments[-1].append(_ReenactedFrame(renderer.render_frame(target.points).copy(), target, alignment))
    return photo, segments


def _scale_lip_gap(face: TrackedFace, gain: float, closed_gap: float) -> TrackedFace:
    """The 192 px mesh measures about half of the true lip gap, but the generator must train on the rig's scale."""
    mesh = face.mesh.copy()
    shift = (mesh[LOWER_LIP] - mesh[UPPER_LIP]) * (gain - 1) * max(1 - closed_gap / max(face.lip_gap, 1e-6), 0) / 2
    mesh[UPPER_LIP] -= shift
    mesh[LOWER_LIP] += shift
    return TrackedFace(mesh)


def _train_generator(
    examples: Sequence[_ReenactedFrame], step_count: int, dense_checkpoint: Path | None, pruned_checkpoint: Path | None
) -> FaceGenerator:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    generator = FaceGenerator()
    discriminator = PatchDiscriminator(in_channels=5)
    set_memory_format(generator, torch.channels_last)
    gaps = np.array([abs(example.target.points[66] - example.target.points[62]) for example in examples], float)
    sampling_weights = gaps + gaps.mean() + 0.1
    probabilities = sampling_weights / sampling_weights.sum()

    def generate_batch() -> GanBatch:
        indices = rng.choice(len(examples), _BATCH_SIZE, p=probabilities).tolist()
        patches = torch.tensor(np.array([_sample_patch(examples[index], rng) for index in indices]))
        inputs, targets, masks = torch.split(patches, [INPUT_CHANNEL_COUNT, 3, 1], 1)
        generated = generator(inputs.contiguous(memory_format=torch.channels_last)) + inputs[:, :3]
        return GanBatch(inputs[:, 3:5], 4 * masks * generated, 4 * masks * targets)

    trainer = GanTrainer(generator, discriminator, generate_batch)
    groups = generator.make_channel_groups()
    dense_steps = step_count // 2
    trainer.run_stage(dense_steps, 3e-3, adversarial_weight=0.01, sparse_groups=groups, checkpoint=dense_checkpoint)
    prune_channels(groups, compute_scale_threshold(groups, _PRUNED_FRACTION))
    trainer.run_stage(step_count - dense_steps, 1.5e-3, adversarial_weight=0.02, checkpoint=pruned_checkpoint)
    set_memory_format(generator, torch.contiguous_format)
    return generator


def _sample_patch(example: _ReenactedFrame, rng: np.random.Generator) -> FloatArray:
    """Return a random patch, aligned to the network's stride, of the stacked input, target and mask channels."""
    rendered, target, alignment = example
    target_channels = target.rgb.transpose(2, 0, 1) * np.float32(2 / 255) - 1
    channels = np.concatenate([build_generator_input(rendered, target.points), target_channels, [alignment.mask]])
    max_cell = (np.array(CROP_SIZE) - _PATCH_SIDE_PX) // TOTAL_STRIDE
    mouth_cell = (alignment.face.points[62] - _PATCH_SIDE_PX / 2) / TOTAL_STRIDE + rng.uniform(-0.5, 1.5, 2)
    if rng.random() < _MOUTH_PATCH_PROBABILITY:
        cell = np.clip(mouth_cell, 0, max_cell).astype(int)
    else:
        cell = rng.integers(max_cell + 1)
    left, top = TOTAL_STRIDE * cell
    return channels[:, top : top + _PATCH_SIDE_PX, left : left + _PATCH_SIDE_PX]
