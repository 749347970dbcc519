"""What the network is asked to get right."""

import torch
from torch import Tensor
from torch.nn import functional

from lipgate_models.lipsync.engine import DELAY_STEPS
from lipgate_models.lipsync.training import phones
from lipgate_models.lipsync.training.clips import Label
from lipgate_models.lipsync.training.network import NetworkOutputs, apply_gates
from lipgate_models.lipsync.training.teacher import TRACKED_CHANNEL_COUNT, CoarticulationTeacher
from lipgate_models.rig import SPEECH_CHANNEL_COUNT, make_pose

_CHANNEL_WEIGHTS = (
    torch.from_numpy(
        make_pose(jaw=2, gap=8, width=3, round=1, press=1, bite=1.5, teeth=0.7, brow=0.7)[:SPEECH_CHANNEL_COUNT]
    )
    + 0.4
)
_VIDEO_TARGET_FRACTION = 0.8  # of the target, where there is film; the teacher gives the rest


def compute_targets(labels: Tensor, teacher: CoarticulationTeacher) -> tuple[Tensor, Tensor, Tensor]:
    """As the teacher gives them, but drawn towards the film where there is one."""
    target, speaking, closure = teacher(labels)
    film = labels[..., Label.JAW :]
    filmed = film.isfinite() & (labels[..., Label.PHONE, None] != phones.SILENCE)
    target[..., :TRACKED_CHANNEL_COUNT] += _VIDEO_TARGET_FRACTION * torch.where(
        filmed, film - target[..., :TRACKED_CHANNEL_COUNT], 0
    )
    return target, speaking, closure


def compute_loss(outputs: NetworkOutputs, labels: Tensor, teacher: CoarticulationTeacher) -> Tensor:
    """`outputs` are by step and batch; `labels` by batch and 10 ms row."""
    shape, closure, speaking, phone_logits = (output[DELAY_STEPS:].transpose(0, 1) for output in outputs)
    steps = slice(0, -2 * DELAY_STEPS, 2)
    target, target_speaking, target_closure = (track[:, steps] for track in compute_targets(labels, teacher))
    phone = labels[..., Label.PHONE].long()

    # The gates' dead zones pass no gradient, so the mouth is judged as if awake, and its shape before any gate.
    moved, speech_mask = apply_gates(shape, closure, torch.tensor(9.0)), target_speaking[..., None]
    error = (moved - target) * speech_mask
    shape_error = (shape - target) * speech_mask * (1 - target_closure[..., None])
    jitter = (moved - 0.7 * target).diff(n=2, dim=1) * speech_mask[:, 1:-1]
    voiceless = 1 + 4.0 * (phone == phones.SILENCE).all(1, keepdim=True)  # where a twitch is most unwelcome
    # Phones are named twice: for the face's moment, and for 40 ms on, where the lips are heading.
    phone_targets = torch.stack([phone[:, steps], phone[:, 4 : 4 - 2 * DELAY_STEPS : 2]], -1)
    return (
        (error.square() @ _CHANNEL_WEIGHTS).mean()
        + 0.2 * (shape_error.square() @ _CHANNEL_WEIGHTS).mean()
        + (error.diff(dim=1).square() @ _CHANNEL_WEIGHTS).mean()
        + 0.7 * (jitter.square() @ _CHANNEL_WEIGHTS).mean()
        + 0.4
        * functional.cross_entropy(
            phone_logits.reshape(-1, len(phones.PHONES)), phone_targets.flatten(), label_smoothing=0.05
        )
        + 0.5 * functional.binary_cross_entropy_with_logits(speaking[..., 0], target_speaking.clamp(0, 1), voiceless)
        + 0.5 * functional.binary_cross_entropy_with_logits(closure[..., 0], target_closure)
        + 0.25 * _compute_closure_loss(closure[..., 0], phone[:, : -2 * DELAY_STEPS])
    )


def _compute_closure_loss(closure: Tensor, phone: Tensor) -> Tensor:
    """The lips must meet at some moment of each p, b and m, and at no moment of t, d, n, k or g.

    An error for each frame would average these brief events away.
    """
    nearby = functional.pad(closure, (1, 1), value=-30).unfold(1, 2, 1).amax(-1).repeat_interleave(2, 1)[:, 1:-1]
    kinds, which, lengths = phone.flatten().unique_consecutive(return_inverse=True, return_counts=True)
    peak_logits = torch.zeros(len(kinds)).scatter_reduce(0, which, nearby.flatten(), "amax", include_self=False)
    meets, parts = (
        torch.isin(kinds, torch.tensor(group)) & (lengths > 1)
        for group in (phones.BILABIALS, phones.NON_BILABIAL_STOPS)
    )
    missed, mistaken = functional.softplus(1 - peak_logits[meets]), functional.softplus(peak_logits[parts] - 1)
    return (3 * missed.sum() + mistaken.sum()) / (len(missed) + len(mistaken) + 1)
