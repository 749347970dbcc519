"""The trained network as one 20 ms step from samples to motion, which is the form that is exported."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lipgate_models.dsp import spectra
from lipgate_models.lipsync.training.network import (
    INPUT_FEATURE_COUNT,
    KERNEL_STEPS,
    LEVEL_DECAY,
    LSTM_UNITS,
    MEL_BAND_COUNT,
    WINDOW_SAMPLES,
    LipSyncNetwork,
    apply_gates,
    compute_features,
    compute_voice_gate,
    update_level,
)
from lipgate_models.rig import SPEECH_CHANNEL_COUNT, Channel

_ROWS = 16
_COLUMNS = WINDOW_SAMPLES // _ROWS
_VOICE_CONFIRMATION_STEPS = 12  # steps of speech with no leap in level, after which the sound counts as a voice's
_RECOVERY = 10 ** (-2 / 10)  # after a bang, the level falls 100 dB a second
_HEADROOM = 316  # but no nearer than 25 dB to the present sound, so that noise between words is not amplified


class Mel(nn.Module):
    """Mel power spectra of two windows, by one Cooley-Tukey split into small products.

    It stays in floats when the rest is quantised: sound spans too wide a range for int8.
    """

    def __init__(self) -> None:
        super().__init__()
        rows, columns = np.arange(_ROWS), np.arange(_COLUMNS)
        bins = rows[:, None] + _ROWS * columns[: _COLUMNS // 2]
        down = np.exp(-2j * np.pi * np.outer(rows, rows) / _ROWS) / WINDOW_SAMPLES
        across = np.exp(-2j * np.pi * columns[:, None] * bins[:, None] / WINDOW_SAMPLES)
        self.window = _make_constant(np.tile(spectra.get_hann_window(WINDOW_SAMPLES), 2))
        self.down = _make_constant(np.stack([down.real, down.imag], 1).reshape(-1, _ROWS))
        self.across = _make_constant(np.block([[across.real, across.imag], [-across.imag, across.real]]))
        self.bank = _make_constant(
            spectra.build_mel_filterbank(MEL_BAND_COUNT, WINDOW_SAMPLES)[np.tile(bins, 2).ravel()].T
        )

    def forward(self, windows: Tensor) -> Tensor:
        grid = (windows * self.window).reshape(2, _ROWS, _COLUMNS).transpose(1, 2)
        half = functional.linear(grid, self.down).reshape(2, _COLUMNS, _ROWS, 2).permute(2, 0, 3, 1)
        parts = (half.reshape(_ROWS, 2, -1) @ self.across).transpose(0, 1).reshape(2, -1)
        return functional.linear(parts * parts, self.bank).reshape(1, -1)


def _make_constant(array: np.typing.ArrayLike) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array, dtype=torch.float32).contiguous(), requires_grad=False)


class LstmCell(nn.Module):
    """One LSTM step as a single linear layer, which the quantiser understands."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        *weights, input_bias, state_bias = lstm.parameters()
        self.gates = nn.Linear(1, 1)
        self.gates.weight = _make_constant(torch.cat(list(weights), 1).detach().numpy())
        self.gates.bias = _make_constant((input_bias + state_bias).detach().numpy())

    def forward(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        write, forget, new, read = self.gates(torch.cat([inputs, hidden], 1)).chunk(4, 1)
        cell = forget.sigmoid() * cell + write.sigmoid() * new.tanh()
        return read.sigmoid() * cell.tanh(), cell


def _recover_from_transients(
    power: Tensor, decayed_level: Tensor, level: Tensor, speaking: Tensor, voice: Tensor, voice_step_count: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Lets the level drop quickly to that of the `voice`, or quiet speech after a bang would go unheard for seconds."""
    voice_step_count = (
        (voice_step_count + 1).clamp(max=_VOICE_CONFIRMATION_STEPS)
        * compute_voice_gate(speaking)
        * (decayed_level / level * (10 / 6)).clamp(max=1 / 6)
    )
    voice = torch.maximum(
        voice * LEVEL_DECAY,
        (voice_step_count - (_VOICE_CONFIRMATION_STEPS - 1)).relu() * torch.minimum(level, 3 * power),
    )
    return (
        torch.minimum(level, torch.maximum(level * _RECOVERY, torch.maximum(voice, _HEADROOM * power))),
        voice,
        voice_step_count,
    )


class StreamingStep(nn.Module):
    def __init__(self, network: LipSyncNetwork) -> None:
        super().__init__()
        self.mel = Mel()
        self.first, self.second, self.last = (
            network.first.fuse_batch_norm(),
            network.second.fuse_batch_norm(),
            network.last.fuse_batch_norm(),
        )
        self.lower, self.upper, self.face = LstmCell(network.lower), LstmCell(network.upper), network.face
        earlier = (KERNEL_STEPS - 1) * INPUT_FEATURE_COUNT, (KERNEL_STEPS - 1) * len(self.first.weight)
        self.sizes = [spectra.HOP_SAMPLES, *earlier, 1, 1, 1, *[LSTM_UNITS] * 4]

    def forward(self, audio: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        before, early, late, level, voice, voice_step_count, *cells = state.split(self.sizes, 1)
        audio = audio.reshape(1, -1)
        mel = self.mel(torch.cat([before, audio[:, : spectra.HOP_SAMPLES], audio], 1))
        decayed_level, level = update_level(mel, level)
        early = torch.cat([early, compute_features(mel, decayed_level, level)], 1)
        late = torch.cat([late, self.first(early).relu()], 1)
        lower = self.lower(self.second(late).relu(), *cells[:2])
        upper = self.upper(lower[0], *cells[2:])
        face = self.face(self.last(torch.cat([lower[0], upper[0]], 1)).relu())
        shape, closure, speaking = face.split([SPEECH_CHANNEL_COUNT, 1, 1], 1)
        spoken = apply_gates(shape, closure, speaking)
        levels = _recover_from_transients(
            mel.sum(-1, keepdim=True), decayed_level, level, speaking, voice, voice_step_count
        )
        kept = [
            audio[:, spectra.HOP_SAMPLES :],
            early[:, INPUT_FEATURE_COUNT:],
            late[:, -self.sizes[2] :],
            *levels,
            *lower,
            *upper,
        ]
        return functional.pad(spoken, (0, len(Channel) - SPEECH_CHANNEL_COUNT)).reshape(-1), torch.cat(kept, 1)
