"""Measures any lip-sync engine on the speakers and noises that training held out."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import soxr

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipsync import LipSync
from lipgate_models.lipsync.training import phones
from lipgate_models.lipsync.training.clips import Label, LabelledClip
from lipgate_models.rig import Channel

Animate = Callable[[FloatArray], FloatArray]  # 16 kHz sound -> motion at 50 frames a second


def load_animator(model_path: Path, engine: str = "network") -> Animate:
    sync = LipSync(SAMPLE_RATE, engine=engine, model=model_path)
    return lambda audio: np.concatenate([sync.push_motion(audio), sync.flush_motion()])


def validate_model(animate: Animate, held_out: dict[str, list[LabelledClip]]) -> dict[str, float]:
    audio, labels = concatenate_clips(held_out["grid"])
    noise = np.resize(np.concatenate([clip.audio / clip.audio.std() for clip in held_out["noise"]]), len(audio))
    higher = soxr.resample(audio, SAMPLE_RATE * 1.15, SAMPLE_RATE)
    scores = dict(zip(("jaw", "gap", "width"), correlate_with_video(animate(audio), labels), strict=True))
    scores["noisy gap"] = correlate_with_video(animate(audio + noise * audio.std() * 0.4), labels)[1]
    scores["other voice gap"] = correlate_with_video(animate(higher), labels, pace=1.15)[1]
    for source in ("librispeech", "speechocean"):
        audio, labels = concatenate_clips(held_out[source])
        scores |= {f"{source} {name}": score for name, score in score_closures(animate(audio), labels).items()}
    for source in ("noise", "music", "chimes"):
        scores[f"moves on {source}"] = (animate(concatenate_clips(held_out[source])[0])[:, Channel.GAP] > 0.05).mean()
        onsets = [np.pad(clip.audio[3000:11000], (4000, 0)) for clip in held_out[source]]
        scores[f"twitches at {source}"] = np.mean(
            [animate(onset)[:, Channel.GAP].max() > 0.05 for onset in onsets]
        ).item()
    return {name: round(float(score), 3) for name, score in scores.items()}


def concatenate_clips(clips: list[LabelledClip]) -> tuple[FloatArray, FloatArray]:
    return np.concatenate([clip.audio for clip in clips]), np.concatenate([clip.labels for clip in clips])


def correlate_with_video(motion: FloatArray, labels: FloatArray, pace: float = 1) -> list[float]:
    """Pearson r of jaw, gap and width with the filmed ones, during speech."""
    rows = np.flatnonzero((labels[:, Label.PHONE] != phones.SILENCE) & np.isfinite(labels[:, Label.GAP]))
    return [
        _compute_correlation(np.interp(rows / 2 / pace, np.arange(len(motion)), prediction), truth)
        for prediction, truth in zip(motion.T, labels[rows, Label.JAW :].T, strict=False)
    ]


def _compute_correlation(prediction: FloatArray, truth: FloatArray) -> float:
    return float(np.corrcoef(prediction, truth)[0, 1]) if np.ptp(prediction) else 0.0


def score_closures(motion: FloatArray, labels: FloatArray) -> dict[str, float]:
    """How the least gap within 20 ms of a consonant tells p, b and m from t, d, n, k and g."""
    phone = labels[:, Label.PHONE]
    gap = np.interp(np.arange(len(phone)) / 2, np.arange(len(motion)), motion[:, Channel.GAP])
    gap /= max(np.percentile(gap, 95), 1e-6)
    cuts = np.flatnonzero(np.diff(phone, prepend=-1, append=-1))
    min_gaps = np.array([gap[max(start - 2, 0) : end + 2].min() for start, end in pairwise(cuts)])
    meet, part = (min_gaps[np.isin(phone[cuts[:-1]], group)] for group in (phones.BILABIALS, phones.NON_BILABIAL_STOPS))
    return {
        "auc": np.mean((meet[:, None] < part) + (meet[:, None] == part) / 2),
        "closed": np.mean(meet < 0.15),
        "false closed": np.mean(part < 0.15),
        "brow": _compute_correlation(motion[: len(phone) // 2, Channel.BROW], labels[1::2, Label.BROW]),
    }
