"""Tunes the network to one speaker's videos."""

from collections.abc import Callable
from pathlib import Path

import torch

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import spectra
from lipgate_models.dsp.framing import FPS
from lipgate_models.lipsync.engine import DEFAULT_MODEL_PATH, DELAY_STEPS
from lipgate_models.lipsync.training import film, validation, weights
from lipgate_models.lipsync.training.clips import Label, label_clip
from lipgate_models.lipsync.training.fit import run_network
from lipgate_models.lipsync.training.network import apply_gates
from lipgate_models.lipsync.training.teacher import TRACKED_CHANNEL_COUNT
from lipgate_models.media import read_audio

MIN_SPEECH_DURATION_S = 20
VALIDATION_FRACTION = 0.2  # the end of the footage
_RIDGE_PENALTY = 0.02  # how strongly the tuned mouth is held to the general one


def tune_to_videos(
    video_paths: list[Path], model_path: Path, landmarker_path: Path | None, report: Callable[[str], None] = print
) -> None:
    clips = [
        label_clip(video_path.name, read_audio(video_path, resample=spectra.SAMPLE_RATE)[0], [])
        for video_path in video_paths
    ]
    audio, labels = validation.concatenate_clips(film.add_tracked_labels(clips, video_paths, landmarker_path))
    before, after = tune_to_tracks(audio, labels[::2, Label.JAW :], model_path)
    report(f"held-out error of jaw, gap and width: {before:.3f} before, {after:.3f} after")


@torch.no_grad()
def tune_to_tracks(audio: FloatArray, mouths: FloatArray, model_path: Path) -> tuple[float, float]:
    """Refits the layer that gives jaw, gap and width, and returns the held-out RMS error before and after.

    What the network hears, and when it shuts or rests, stays as it is: a few minutes of film could only spoil that.
    """
    network, teacher = weights.load_checkpoint(DEFAULT_MODEL_PATH)
    hidden: list[torch.Tensor] = []
    network.last.register_forward_hook(lambda _module, _inputs, output: hidden.append(output[DELAY_STEPS:, 0]))
    shape, closure, speaking, _ = run_network(network, audio)
    filmed = torch.from_numpy(mouths[: len(shape)])
    rows = (filmed.isfinite().all(1) & (speaking[:, 0] > 2)).nonzero()[:, 0]
    if len(rows) < MIN_SPEECH_DURATION_S * FPS:
        raise InputError(
            f"the videos show a face speaking for {len(rows) / FPS:.0f} s; {MIN_SPEECH_DURATION_S} s are needed"
        )
    training_rows, validation_rows = rows.tensor_split([round(len(rows) * (1 - VALIDATION_FRACTION))])

    def compute_error(shape: torch.Tensor) -> float:
        return float(
            (apply_gates(shape, closure, speaking)[:, :TRACKED_CHANNEL_COUNT] - filmed)[validation_rows]
            .square()
            .mean()
            .sqrt()
        )

    inputs = torch.nn.functional.pad(hidden[0], (0, 1), value=1)
    parted = training_rows[closure[training_rows, 0] < 0]
    design, residuals = inputs[parted], (filmed - shape[:, :TRACKED_CHANNEL_COUNT])[parted]
    gram = design.T @ design
    change = torch.linalg.solve(gram + _RIDGE_PENALTY * gram.diag().mean() * torch.eye(len(gram)), design.T @ residuals)
    network.face.weight[:TRACKED_CHANNEL_COUNT] += change[:-1].T
    network.face.bias[:TRACKED_CHANNEL_COUNT] += change[-1]
    weights.save_checkpoint(network, teacher, model_path)
    weights.export_network(network, model_path)
    return compute_error(shape), compute_error(network.face(hidden[0])[:, : shape.shape[1]])
