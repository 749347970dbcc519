"""The personal generator: a small encoder-decoder with one skip connection."""

from typing import override

import torch
from torch import Tensor, nn

from lipgate_models.portrait.personal_generator import INPUT_CHANNEL_COUNT
from lipgate_models.training.gan import make_channel_group, make_conv_block
from lipgate_models.training.slimming import ChannelGroup

TOTAL_STRIDE = 8
_BLOCK_SHAPES = [(INPUT_CHANNEL_COUNT, 24, 2), (24, 40, 2), (40, 56, 2), (56, 56, 1), (56, 32, 1)]  # in, out, stride


class FaceGenerator(nn.Module):
    """The attribute names are the keys of checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*make_conv_block(in_channels, out_channels, stride=stride))
            for in_channels, out_channels, stride in _BLOCK_SHAPES
        )
        self.deep = nn.Conv2d(32, 16, 1)
        self.near = nn.Conv2d(24, 16, 3, padding=1)  # the skip connection
        self.last = nn.Conv2d(16, 12, 3, padding=1)
        self.upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        for weight in self.last.parameters():  # the residual starts at zero
            nn.init.zeros_(weight)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        block1, block2, block3, block4, block5 = self.blocks
        shallow_features = block1(inputs)
        deep_features = self.deep(block5(self.upsample(block4(block3(block2(shallow_features))))))
        features = torch.relu(self.upsample(deep_features) + self.near(shallow_features))
        return nn.functional.pixel_shuffle(self.last(features), 2) / 4

    def make_channel_groups(self) -> list[ChannelGroup]:
        consumers = [*(next(block.children()) for block in list(self.blocks)[1:]), self.deep]
        groups = [make_channel_group(block, consumer) for block, consumer in zip(self.blocks, consumers, strict=True)]
        groups[0].consumers.append(self.near)
        return groups
