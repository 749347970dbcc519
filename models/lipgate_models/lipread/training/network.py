"""The torch encoders: a visual or an audio front end, and a BiLSTM that classifies each frame's word and state."""

from pathlib import Path
from typing import Self, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lipgate_models.io.atomic import open_atomic
from lipgate_models.lipread.audio_features import AUDIO_FEATURE_SIZE
from lipgate_models.lipread.encoders import AUDIO_FILENAMES, VISUAL_FILENAMES
from lipgate_models.lipread.mouth_crops import CROP_SIDE_PX
from lipgate_models.lipread.vocabulary import SILENCE_CLASS
from lipgate_models.training.convolution import MatrixConv2d
from lipgate_models.training.export import export_litert
from lipgate_models.training.slimming import ChannelGroup, keep_channels

_FEATURE_SIZE = 64
_OUTPUT_SIZE = SILENCE_CLASS + 2  # the last output is the SNR estimate, in bels
_CONV_OUTPUT_AREAS = (12 * 16, 12 * 16, 6 * 8, 3 * 4)
_POOLED_LAYER_INDICES = (1, 2)
_STORED_PREFIXES = {  # state-dict prefix: its form in checkpoints, which must not change
    "front_end.convolutions.": "front.layers.",
    "front_end.norms.": "front.norms.",
    "front_end.projection.": "front.out.",
    "front_end.output_norm.": "front.level.",
    "lstm.": "memory.",
}


class VisualFrontEnd(nn.Module):
    """A VGG-style CNN on one mouth image."""

    def __init__(self) -> None:
        super().__init__()
        convolutions = [MatrixConv2d(1, 16, 5, 2), MatrixConv2d(16, 32), MatrixConv2d(32, 48), MatrixConv2d(48, 96)]
        norms = [nn.BatchNorm2d(convolution.out_features) for convolution in convolutions]
        self.convolutions = nn.ModuleList(convolutions)
        self.norms = nn.ModuleList(norms)
        self.projection = nn.Linear(96 * _CONV_OUTPUT_AREAS[-1], _FEATURE_SIZE, bias=False)
        self.output_norm = nn.BatchNorm1d(_FEATURE_SIZE)
        self.channel_groups = [
            ChannelGroup(convolution, norm, [consumer])
            for convolution, norm, consumer in zip(
                convolutions, norms, [*convolutions[1:], self.projection], strict=True
            )
        ]

    @override
    def forward(self, images: Tensor) -> Tensor:
        feature_maps = images[:, None, 4:-4]
        for index, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            feature_maps = norm(convolution(feature_maps).contiguous(memory_format=torch.channels_last))
            if index in _POOLED_LAYER_INDICES:
                feature_maps = functional.max_pool2d(feature_maps, 2)
            feature_maps = feature_maps.relu()
        features: Tensor = self.output_norm(self.projection(feature_maps.permute(0, 2, 3, 1).flatten(1)))
        return features


class EncoderNetwork(nn.Module):
    def __init__(self, *, is_visual: bool) -> None:
        super().__init__()
        self.is_visual = is_visual
        hidden_size = 128 if is_visual else 64
        # Initialised for both modalities, so that a seed gives the random draws that the shipped weights used.
        audio_front_end = nn.Sequential(
            nn.Linear(AUDIO_FEATURE_SIZE, 192), nn.ReLU(), nn.Linear(192, _FEATURE_SIZE), nn.BatchNorm1d(_FEATURE_SIZE)
        )
        self.front_end = VisualFrontEnd() if is_visual else audio_front_end
        self.lstm = nn.LSTM(2 * _FEATURE_SIZE, hidden_size, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(2 * hidden_size, _OUTPUT_SIZE)

    @property
    def channel_groups(self) -> list[ChannelGroup]:
        return self.front_end.channel_groups if isinstance(self.front_end, VisualFrontEnd) else []

    @override
    def forward(self, features: Tensor) -> Tensor:
        """Map (clips, frames, features), from `front_end`, to (clips, frames, logits)."""
        padded = torch.cat([features[:, :1], features, features[:, -1:]], 1)
        features_with_deltas = torch.cat([features, padded[:, 2:] - padded[:, :-2]], 2)
        hidden_states, _ = self.lstm(self.dropout(features_with_deltas))
        logits: Tensor = self.head(self.dropout(hidden_states))
        return logits

    def save_checkpoint(self, path: Path) -> None:
        with open_atomic(path) as file:
            np.savez(file, **{_get_stored_key(name): tensor.numpy() for name, tensor in self.state_dict().items()})

    def load_checkpoint(self, path: Path) -> Self:
        """Load the weights, after pruning to the checkpoint's channel counts."""
        with np.load(path) as arrays:
            state = {name: torch.from_numpy(arrays[_get_stored_key(name)]) for name in self.state_dict()}
        for index, group in enumerate(self.channel_groups):
            keep_channels(group, torch.arange(len(state[f"front_end.norms.{index}.weight"])))
        self.load_state_dict(state)
        return self

    def export_weights(self, output_directory: Path) -> None:
        filenames = VISUAL_FILENAMES if self.is_visual else AUDIO_FILENAMES
        example_frame = torch.zeros((1, CROP_SIDE_PX, CROP_SIDE_PX) if self.is_visual else (1, AUDIO_FEATURE_SIZE))
        export_litert(self.front_end, [example_frame], output_directory / filenames.front_end, int8=True)
        example_inputs = [torch.zeros(2, 2 * _FEATURE_SIZE), torch.zeros(2, 2 * self.lstm.hidden_size)]
        export_litert(BiLstmStep(self), example_inputs, output_directory / filenames.lstm_step, int8=True)


class BiLstmStep(nn.Module):
    """One time step of both directions: row 0 is forward and row 1 backward. A frame's logits are the sum of both."""

    def __init__(self, network: EncoderNetwork) -> None:
        super().__init__()
        self.hidden_size = network.lstm.hidden_size
        self.gate_layers = nn.ModuleList()
        self.output_layers = nn.ModuleList()
        weights = network.lstm.state_dict()
        for suffix, head_weight in zip(("l0", "l0_reverse"), network.head.weight.chunk(2, 1), strict=True):
            gate_weight = torch.cat([weights[f"weight_ih_{suffix}"], weights[f"weight_hh_{suffix}"]], 1)
            gate_bias = weights[f"bias_ih_{suffix}"] + weights[f"bias_hh_{suffix}"]
            self.gate_layers.append(_make_linear(gate_weight, gate_bias))
            self.output_layers.append(_make_linear(head_weight, network.head.bias / 2))

    @override
    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """Each output row is the new hidden state, the new cell state and the logits."""
        gates = _apply_per_direction(self.gate_layers, torch.cat([features, state[:, : self.hidden_size]], 1))
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * state[:, self.hidden_size :] + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        return torch.cat([hidden, cell, _apply_per_direction(self.output_layers, hidden)], 1)


def count_multiplications(module: nn.Module) -> int:
    """Return the multiplications per frame of a visual front end, or of a network that contains one."""
    convolutions = [layer for layer in module.modules() if isinstance(layer, MatrixConv2d)]
    weight_reuse_count = sum(
        layer.weight.numel() * (area - 1) for layer, area in zip(convolutions, _CONV_OUTPUT_AREAS, strict=True)
    )
    return weight_reuse_count + sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)


def _get_stored_key(name: str) -> str:
    for prefix, stored_prefix in _STORED_PREFIXES.items():
        if name.startswith(prefix):
            return stored_prefix + name.removeprefix(prefix)
    return name


def _apply_per_direction(layers: nn.ModuleList, rows: Tensor) -> Tensor:
    return torch.cat([layer(rows[index : index + 1]) for index, layer in enumerate(layers)])


def _make_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
