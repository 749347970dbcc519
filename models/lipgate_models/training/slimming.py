"""Network slimming (Liu et al. 2017): an L1 penalty on batch-norm scales, then pruning of low-scale channels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

type PrunableLayer = nn.Linear | nn.Conv1d | nn.Conv2d


@dataclass
class ChannelGroup:
    """The output channels of `producer`, which pass through `norm` to `consumers`.

    A consumer's input may be several consecutive sets of these channels, as with stacked frames.
    """

    producer: PrunableLayer
    norm: nn.BatchNorm1d | nn.BatchNorm2d
    consumers: list[PrunableLayer | nn.LSTM]


def compute_sparsity_penalty(groups: Iterable[ChannelGroup]) -> Tensor:
    """Return the L1 term to add to the loss."""
    return _collect_scales(groups).sum()


def compute_scale_threshold(groups: Iterable[ChannelGroup], fraction: float) -> float:
    """Return the scale below which `fraction` of all the channels lie."""
    return float(_collect_scales(groups).detach().quantile(fraction))


def prune_channels(groups: Iterable[ChannelGroup], min_scale: float, multiple: int = 4) -> None:
    """Remove, in place, the channels below `min_scale`. The remaining count is rounded up to `multiple`, for SIMD."""
    for group in groups:
        scales = group.norm.weight.detach().abs()
        kept_count = max(1, math.ceil(int((scales >= min_scale).sum()) / multiple)) * multiple
        keep_channels(group, scales.argsort(descending=True)[:kept_count].sort().values)


def keep_channels(group: ChannelGroup, indices: Tensor) -> None:
    """Keep only the channels at `indices`. This replaces parameters, so create a new optimiser afterwards."""
    channel_count = group.norm.num_features
    for module in (group.producer, group.norm):
        for name, tensor in module.state_dict().items():
            if tensor.ndim:
                _replace_tensor(module, name, tensor[indices])
    for consumer in group.consumers:
        name = "weight_ih_l0" if isinstance(consumer, nn.LSTM) else "weight"
        weight = consumer.get_parameter(name).detach().unflatten(1, (-1, channel_count))[:, :, indices].flatten(1, 2)
        _replace_tensor(consumer, name, weight)
        if isinstance(consumer, nn.LSTM):
            consumer.input_size = weight.shape[1]
    group.norm.num_features = len(indices)
    if isinstance(group.producer, nn.Linear):
        group.producer.out_features = len(indices)
    else:
        group.producer.out_channels = len(indices)


def _replace_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(tensor) if is_parameter else tensor)


def _collect_scales(groups: Iterable[ChannelGroup]) -> Tensor:
    return torch.cat([group.norm.weight.abs() for group in groups])
