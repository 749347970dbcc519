"""The CNN-LSTM, over whole sequences."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lipgate_models.lipsync.training.phones import PHONES
from lipgate_models.lipsync.training.teacher import MIN_OPEN_GAP
from lipgate_models.rig import SPEECH_CHANNEL_COUNT, make_pose
from lipgate_models.training.slimming import ChannelGroup

WINDOW_SAMPLES = 320
MEL_BAND_COUNT = 40
INPUT_FEATURE_COUNT = 2 * MEL_BAND_COUNT + 1
KERNEL_STEPS = 3
LSTM_UNITS = 144
LEVEL_DECAY = 10 ** (-0.24 / 10)  # the running level falls 12 dB a second
MIN_LEVEL = 1e-9  # the level never falls below this, so that dither is not amplified
_MIN_SHAPE = torch.from_numpy(make_pose(width=-1, brow=-1, gap=MIN_OPEN_GAP)[:SPEECH_CHANNEL_COUNT])
_GAP_MASK = torch.from_numpy(make_pose(gap=1)[:SPEECH_CHANNEL_COUNT])


class NetworkOutputs(NamedTuple):
    shape: Tensor  # of the mouth, before it is shut or put at rest
    closure: Tensor  # logit: the lips meet on p, b or m
    speaking: Tensor  # logit
    phones: Tensor  # logits, which only training uses


def compute_features(mel: Tensor, decayed_level: Tensor, level: Tensor) -> Tensor:
    """Log-mel against the running peak level, which makes the network deaf to gain, and that level's rise."""
    return torch.cat([torch.log(mel / level + 1e-6) * 0.25 + 2, decayed_level / level], -1)


def update_level(mel: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """The level faded by one step, and the new level."""
    decayed_level = level * LEVEL_DECAY
    return decayed_level, torch.maximum(decayed_level, mel.sum(-1, keepdim=True) + MIN_LEVEL)


def apply_gates(shape: Tensor, closure: Tensor, speaking: Tensor) -> Tensor:
    """Both gates reach exactly 0, so lips really meet and a silent face is really still."""
    # relu6 clamps to sixths here: LiteRT's fast path lacks a clamp from 0 to 1.
    meeting = functional.relu6(7.5 * torch.sigmoid(closure) - 0.3)
    return torch.maximum(shape, _MIN_SHAPE).clamp(max=1) * (6 - meeting * _GAP_MASK) * compute_voice_gate(speaking) / 36


def compute_voice_gate(speaking: Tensor) -> Tensor:
    """0 at rest, and 6 while a voice is heard."""
    return functional.relu6(12 * torch.sigmoid(speaking) - 4.2)


class PrunableLayer(nn.Module):
    """A layer whose channels can be slimmed. Given stacked steps it is a convolution over time."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)
        nn.init.constant_(self.norm.weight, 0.5)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.relu(self.norm(self.linear(inputs.flatten(0, -2)))).reshape(*inputs.shape[:-1], -1)

    def fuse_batch_norm(self) -> nn.Linear:
        return nn.utils.fuse_linear_bn_eval(self.linear.eval(), self.norm.eval())


class LipSyncNetwork(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (176, 208, 160)) -> None:
        super().__init__()
        first, second, last = widths
        self.first, self.second = (
            PrunableLayer(KERNEL_STEPS * INPUT_FEATURE_COUNT, first),
            PrunableLayer(KERNEL_STEPS * first, second),
        )
        self.lower, self.upper = nn.LSTM(second, LSTM_UNITS), nn.LSTM(LSTM_UNITS, LSTM_UNITS)
        self.last = PrunableLayer(2 * LSTM_UNITS, last)
        self.face, self.phones = nn.Linear(last, SPEECH_CHANNEL_COUNT + 2), nn.Linear(last, 2 * len(PHONES))

    def get_channel_groups(self) -> list[ChannelGroup]:
        return [
            ChannelGroup(self.first.linear, self.first.norm, [self.second.linear]),
            ChannelGroup(self.second.linear, self.second.norm, [self.lower]),
            ChannelGroup(self.last.linear, self.last.norm, [self.face, self.phones]),
        ]

    def forward(self, mel: Tensor, level: Tensor, state: Tensor) -> tuple[NetworkOutputs, Tensor]:
        """(time, batch, 2 * BANDS) with the level and LSTM memory to start from -> outputs, and the new memory."""
        levels = []
        for step in mel:
            decayed_level, level = update_level(step, level)
            levels.append(torch.stack([decayed_level, level]))
        convolved = self.second(_stack_steps(self.first(_stack_steps(compute_features(mel, *torch.stack(levels, 1))))))
        lower, lower_state = self.lower(convolved, tuple(state[:2]))
        upper, upper_state = self.upper(lower, tuple(state[2:]))
        last = self.last(torch.cat([lower, upper], -1))
        shape, closure, speaking = self.face(last).split([SPEECH_CHANNEL_COUNT, 1, 1], -1)
        return NetworkOutputs(shape, closure, speaking, self.phones(last)), torch.stack(
            [*lower_state, *upper_state]
        ).detach()


def make_initial_state(batch: int) -> Tensor:
    return torch.zeros(4, 1, batch, LSTM_UNITS)


def _stack_steps(steps: Tensor) -> Tensor:
    padded = functional.pad(steps, (0, 0, 0, 0, KERNEL_STEPS - 1, 0))
    return torch.cat([padded[offset : offset + len(steps)] for offset in range(KERNEL_STEPS)], -1)
