"""The small networks whose logits and embeddings are the forests' features, and their training loops."""

from collections.abc import Callable, Sequence
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from lipgate_models.array_types import FloatArray
from lipgate_models.emotion import EMOTIONS
from lipgate_models.emotion.features import WINDOW_FRAMES
from lipgate_models.emotion.forest import compute_balancing_weights
from lipgate_models.emotion.training.batches import VoiceBatchSampler
from lipgate_models.emotion.training.corpus import EmotionUtterance, FaceDataset
from lipgate_models.emotion.voice import BAND_COUNT, INPUT_SIZE
from lipgate_models.training.convolution import MatrixConv2d
from lipgate_models.training.muon import MuonOptimiser, compute_learning_rate

_CLASS_COUNT = len(EMOTIONS)  # the voice network has noise instead of surprise
_VOICE_HIDDEN_SIZE = 128
_FACE_HIDDEN_SIZE = 192
_EMBEDDING_SIZE = 32
_ENSEMBLE_SIZE = 3
_FACE_BATCH_SIZE = 256

type BatchSampler = Callable[[], tuple[Tensor, Tensor]]  # returns inputs and target distributions


class ClassifierHead(nn.Module):
    """Outputs the centred class logits, followed by the embedding."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(input_size, _EMBEDDING_SIZE), nn.BatchNorm1d(_EMBEDDING_SIZE)
        )
        self.classify = nn.Linear(_EMBEDDING_SIZE, _CLASS_COUNT)

    @override
    def forward(self, features: Tensor) -> Tensor:
        embedding = self.embed(features)
        logits = self.classify(embedding.relu())
        return torch.cat([logits - logits.mean(1, keepdim=True), embedding], 1)


class Ensemble(nn.ModuleList):
    """Outputs the mean logits of independently trained members, followed by each member's embedding."""

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.stack([member(inputs) for member in self], 1)
        return torch.cat([outputs[..., :_CLASS_COUNT].mean(1), outputs[..., _CLASS_COUNT:].flatten(1)], 1)


class VoiceNetwork(nn.Module):
    """Three convolutions over the spectrogram and two over time, pooled to each channel's mean and deviation."""

    def __init__(self) -> None:
        super().__init__()
        self.spectral_layers = nn.Sequential()
        for layer in (MatrixConv2d(1, 16, 5, 2), MatrixConv2d(16, 32, 3, 2), MatrixConv2d(32, 48, 3, (1, 2))):
            self.spectral_layers.extend([layer, nn.BatchNorm2d(layer.out_features), nn.ReLU(inplace=True)])
        width = _VOICE_HIDDEN_SIZE
        input_sizes = [48 * BAND_COUNT // 8 + 4 * (INPUT_SIZE - BAND_COUNT), 3 * width, 3 * width]
        self.temporal_layers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()) for size in input_sizes
        )
        self.head = ClassifierHead(2 * width)

    @override
    def forward(self, windows: Tensor) -> Tensor:
        def apply_layer(index: int, *inputs: Tensor) -> Tensor:
            outputs: Tensor = self.temporal_layers[index](torch.cat(inputs, 2).flatten(0, 1))
            return outputs.reshape(len(windows), -1, _VOICE_HIDDEN_SIZE)

        feature_maps = self.spectral_layers(windows[..., :BAND_COUNT, None].contiguous().permute(0, 3, 1, 2))
        prosody = windows[..., BAND_COUNT:].reshape(len(windows), WINDOW_FRAMES // 4, -1)
        frames = apply_layer(0, feature_maps.permute(0, 2, 3, 1).flatten(2), prosody)
        frames = frames[:, 1:-1] + apply_layer(1, frames[:, :-2], frames[:, 1:-1], frames[:, 2:])
        frames = frames[:, 2:-2] + apply_layer(2, frames[:, :-4], frames[:, 2:-2], frames[:, 4:])
        mean = frames.mean(1)
        features: Tensor = self.head(torch.cat([mean, (frames - mean[:, None]).abs().mean(1)], 1))
        return features


class PcaWhitening(nn.Module):
    """Projects shapes on their principal components, at unit variance. The minor components need float precision."""

    def __init__(self, shapes: Tensor, component_count: int = 96) -> None:
        super().__init__()
        vectors = shapes.flatten(1)
        variances, components = torch.linalg.eigh(vectors.T.cov())
        scaled_components = components / (variances.clamp(min=0) + 1e-4).sqrt()
        self.mean = nn.Buffer(vectors.mean(0))
        self.projection = nn.Buffer(scaled_components[:, -component_count:].T.contiguous())

    @override
    def forward(self, shapes: Tensor) -> Tensor:
        return functional.linear(shapes.flatten(1) - self.mean, self.projection)


class HorizontalFlip(nn.Module):
    """Mirrors face shapes. The point correspondence is derived from `mean_shape`."""

    def __init__(self, mean_shape: FloatArray) -> None:
        super().__init__()
        distances = np.linalg.norm(mean_shape[:, None] * [-1, 1] - mean_shape, axis=2)
        self.mirror_indices = nn.Buffer(torch.tensor(distances.argmin(1)))
        self.signs = nn.Buffer(torch.tensor([-1.0, 1.0]))

    @override
    def forward(self, shapes: Tensor) -> Tensor:
        return shapes.index_select(1, self.mirror_indices) * self.signs


class FaceNetwork(nn.Module):
    """Averages an ensemble's outputs for a face and for its mirror image."""

    def __init__(self, flip: HorizontalFlip, whitening: PcaWhitening, ensemble: Ensemble) -> None:
        super().__init__()
        self.flip = flip
        self.classifier = nn.Sequential(whitening, ensemble)

    @override
    def forward(self, shapes: Tensor) -> Tensor:
        outputs: Tensor = self.classifier(torch.cat([shapes, self.flip(shapes)])).unflatten(0, (2, -1))
        return outputs.mean(0)


def train_voice_network(utterances: Sequence[EmotionUtterance], step_count: int) -> nn.Module:
    torch.manual_seed(0)
    return _train_ensemble(VoiceNetwork, VoiceBatchSampler(utterances).sample_batch, step_count)


def train_face_network(faces: FaceDataset, step_count: int) -> nn.Module:
    torch.manual_seed(0)
    flip = HorizontalFlip(faces.shapes.mean(0))
    original_shapes = torch.tensor(faces.shapes)
    shapes = torch.cat([original_shapes, flip(original_shapes)])
    whitening = PcaWhitening(shapes)
    inputs = whitening(shapes)
    targets = torch.tensor(faces.vote_fractions).repeat(2, 1)
    sampling_weights = torch.tensor(compute_balancing_weights(faces.labels) ** 0.7).repeat(2)

    def sample_mixup_batch() -> tuple[Tensor, Tensor]:
        indices, partners = torch.multinomial(sampling_weights, 2 * _FACE_BATCH_SIZE, replacement=True).chunk(2)
        fractions = 0.5 * torch.rand(_FACE_BATCH_SIZE, 1) ** 2
        mixed = inputs[indices].lerp(inputs[partners], fractions)
        return mixed + 0.25 * torch.randn_like(mixed), targets[indices].lerp(targets[partners], fractions)

    def build_member() -> nn.Module:
        width = _FACE_HIDDEN_SIZE
        return nn.Sequential(nn.Linear(inputs.shape[1], width), nn.BatchNorm1d(width), nn.ReLU(), ClassifierHead(width))

    return FaceNetwork(flip, whitening, _train_ensemble(build_member, sample_mixup_batch, step_count)).eval()


def _train_ensemble(build_member: Callable[[], nn.Module], sample_batch: BatchSampler, step_count: int) -> Ensemble:
    return Ensemble(_train_member(build_member(), sample_batch, step_count) for _ in range(_ENSEMBLE_SIZE)).eval()


def _train_member(network: nn.Module, sample_batch: BatchSampler, step_count: int) -> nn.Module:
    optimiser = MuonOptimiser(network, weight_decay=0.2)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))
    torch.set_flush_denormal(True)
    for step in trange(step_count, mininterval=60):
        inputs, targets = sample_batch()
        with autocast:
            logits = network(inputs)[:, :_CLASS_COUNT]
        functional.cross_entropy(logits.float(), targets).backward()
        optimiser.step(compute_learning_rate(6e-3, step, step_count, hold_fraction=0.2))
    return network.eval()
