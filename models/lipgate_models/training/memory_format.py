"""The memory format of convolution weights."""

import torch
from torch import nn


def set_memory_format(module: nn.Module, memory_format: torch.memory_format) -> None:
    """`channels_last` trains faster on a CPU; the exporter requires `contiguous_format`."""
    module.to(memory_format=memory_format)
