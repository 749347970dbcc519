"""Turns phones in context into mouth motion, so that speech without film can teach the network.

A dominance model after Cohen and Massaro: each phone pulls the mouth towards its pose, with a strength and
a reach in time of its own. It starts from phonetics and is fitted to film, so phones never filmed stay sound.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lipgate_models.lipsync.training import phones
from lipgate_models.lipsync.training.clips import Label, LabelledClip
from lipgate_models.rig import Channel

TRACKED_CHANNEL_COUNT = Channel.WIDTH + 1  # film gives this many channels
MIN_OPEN_GAP = 0.14  # of lips that are speaking and not closing on p, b or m
_SHRINKAGE = 0.7  # how much of the one filmed speaker's habits is taken to hold for everyone
_TIMES = torch.arange(-25, 26) / 100  # how far before and after a moment phones can pull


def _make_kernel(lead: Tensor, spread: Tensor) -> Tensor:
    """Weights over `_TIMES`, with one spread for the past and one for the future."""
    offsets = _TIMES - lead[..., None]
    return torch.softmax(-0.5 * (offsets / torch.where(offsets < 0, spread[..., :1], spread[..., 1:])) ** 2, -1)


def _smooth_tracks(tracks: Tensor, kernels: Tensor) -> Tensor:
    """(batch, time, n) tracks, each weighted by its own bell or all by one."""
    count, reach = tracks.shape[-1], len(_TIMES) // 2
    padded = functional.pad(tracks.mT, (reach, reach), "replicate")
    return functional.conv1d(padded, kernels.expand(count, -1)[:, None], groups=count).mT


def _build_prior_strengths() -> Tensor:
    """Logarithms, by phone, near or far reach, and filmed channel."""
    strengths = torch.zeros(len(phones.PHONES), 2, TRACKED_CHANNEL_COUNT)
    strengths[:, 1] = -1
    strengths[phones.get_indices("HH SIL K G NG X")] -= 1
    strengths[phones.get_indices("T D N L P B M"), :, Channel.WIDTH] -= 1
    strengths[phones.get_indices("P B M F V W"), :, Channel.GAP] += 1
    strengths[phones.get_indices("W UW UE OW AO UH OY SH ZH CH JH"), :, Channel.WIDTH] += 0.7
    return strengths


class CoarticulationTeacher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pose_change = nn.Parameter(torch.zeros(len(phones.PHONES), 2, TRACKED_CHANNEL_COUNT))
        self.strength_change = nn.Parameter(torch.zeros(len(phones.PHONES), 2, TRACKED_CHANNEL_COUNT))
        self.stress_gain = nn.Parameter(torch.zeros(TRACKED_CHANNEL_COUNT))
        self.lead = nn.Parameter(
            torch.full((2 * TRACKED_CHANNEL_COUNT + 1,), 0.3)
        )  # tenths of a second; the last is the closure's
        self.log_spread = nn.Parameter(
            torch.tensor([[0.025] * 2] * TRACKED_CHANNEL_COUNT + [[0.06] * 2] * TRACKED_CHANNEL_COUNT).log()
        )

    def forward(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(batch, time, Label) -> the spoken channels, whether there is speech, and whether the lips are shut."""
        phone, progress = labels[..., Label.PHONE].long(), labels[..., Label.PROGRESS, None]
        poses = torch.from_numpy(phones.POSES) + functional.pad(
            self.pose_change, (0, Channel.BROW - TRACKED_CHANNEL_COUNT)
        )
        target = torch.lerp(poses[phone, 0], poses[phone, 1], progress)
        stress = labels[..., Label.STRESS] * torch.isin(phone, torch.tensor(phones.VOWELS))
        pulled = target[..., :TRACKED_CHANNEL_COUNT] * (1 + stress[..., None] * self.stress_gain)

        strength = (_build_prior_strengths() + self.strength_change).exp()[phone]
        kernels = _make_kernel(self.lead[:-1] / 10, self.log_spread.exp())
        pulls = (
            _smooth_tracks((strength * pulled[..., None, :]).flatten(2), kernels)
            .unflatten(2, (2, TRACKED_CHANNEL_COUNT))
            .sum(2)
        )
        jaw, gap, width = (
            pulls / _smooth_tracks(strength.flatten(2), kernels).unflatten(2, (2, TRACKED_CHANNEL_COUNT)).sum(2)
        ).unbind(-1)

        brief = _make_kernel(self.lead[-1] / 10, torch.tensor([0.015, 0.015]))
        rounding = _smooth_tracks(
            target[..., Channel.ROUND, None], kernels[TRACKED_CHANNEL_COUNT + Channel.WIDTH] / 2 + brief / 2
        )
        details = _smooth_tracks(target[..., Channel.PRESS :], brief)
        closure = (1.6 * details[..., 0] - 0.15).clamp(0, 1)
        mouth = torch.stack([jaw.clamp(0, 1), gap.clamp(MIN_OPEN_GAP, 1) * (1 - closure), width.clamp(-1, 1)], -1)
        motion = torch.cat([mouth, rounding, details, labels[..., Label.BROW, None]], -1)
        return motion, _compute_speech_mask(phone), closure

    @classmethod
    def fit_to_clips(cls, clips: list[LabelledClip], max_step_count: int) -> CoarticulationTeacher:
        teacher, steps = cls(), min(max_step_count, 300)
        rows = np.concatenate([clip.labels for clip in clips])
        labels = torch.from_numpy(np.resize(rows, (-(-len(rows) // 500), 500, len(Label))))
        optimiser = torch.optim.Adam(teacher.parameters(), 0.03)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            batch = labels[torch.randint(len(labels), (32,))]
            seen = (batch[..., Label.PHONE] != phones.SILENCE) & batch[..., Label.GAP].isfinite()
            error = (teacher(batch)[0][..., :TRACKED_CHANNEL_COUNT] - batch[..., Label.JAW :])[seen].square().mean()
            penalty = 2e-3 * teacher.pose_change.square().sum() + 3e-5 * teacher.strength_change.square().sum()
            optimiser.zero_grad()
            (error + penalty).backward()
            optimiser.step()
            schedule.step()
        teacher.requires_grad_(False)
        teacher.pose_change.mul_(_SHRINKAGE)
        teacher.strength_change.mul_(_SHRINKAGE)
        return teacher


def _compute_speech_mask(phone: Tensor) -> Tensor:
    """1 from just before speech until just after it, and easing to 0 in longer pauses."""
    is_speech = functional.pad((phone != phones.SILENCE).float(), (13, 5))
    held = functional.max_pool1d(is_speech[:, None], 19, 1).mT
    return _smooth_tracks(held, _make_kernel(torch.tensor(0.0), torch.tensor([0.035, 0.015])))[..., 0]
