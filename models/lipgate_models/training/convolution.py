"""A 2D convolution that stores its kernel as a matrix, which is the form that Muon and slimming operate on."""

from typing import override

from torch import Tensor, nn
from torch.nn import functional


class MatrixConv2d(nn.Linear):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int | tuple[int, int] = 1
    ) -> None:
        super().__init__(in_channels * kernel_size * kernel_size, out_channels, bias=False)
        self.kernel_size = kernel_size
        self.stride = stride

    @override
    def forward(self, input: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (self.kernel_size, self.kernel_size, -1)).permute(0, 3, 1, 2)
        return functional.conv2d(input, kernel, stride=self.stride, padding=self.kernel_size // 2)
