"""Conditional GAN training: a least-squares patch discriminator, feature matching and an L1 pixel loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lipgate_models.io.atomic import open_atomic
from lipgate_models.training.slimming import ChannelGroup, compute_sparsity_penalty

_CHECKPOINT_INTERVAL_STEPS = 250
_WARMUP_STEPS = 30
_SPARSITY_WEIGHT = 3e-4


class GanBatch(NamedTuple):
    condition: Tensor  # the discriminator's additional input
    generated: Tensor
    target: Tensor


def make_conv_block(in_channels: int, out_channels: int, *, kernel_size: int = 3, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]


def make_channel_group(block: nn.Module, consumer: nn.Module) -> ChannelGroup:
    """Return the prunable channels between a block from `make_conv_block` and the convolution that reads them."""
    convolution, norm, *_ = block.children()
    assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and isinstance(consumer, nn.Conv2d)
    return ChannelGroup(convolution, norm, [consumer])


def get_checkpoint_paths(work_directory: Path | None, run_name: str) -> tuple[Path | None, Path | None]:
    """Return the checkpoint paths of the stages before and after pruning."""
    if work_directory is None:
        return None, None
    return work_directory / f"{run_name}-dense.pt", work_directory / f"{run_name}-slim.pt"


class PatchDiscriminator(nn.Module):
    def __init__(self, in_channels: int, width: int = 16) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.Conv2d(in_channels, width, 4, 2, 1), nn.Conv2d(width, 2 * width, 4, 2, 1), nn.Conv2d(2 * width, 1, 3)]
        )

    @override
    def forward(self, condition: Tensor, image: Tensor) -> list[Tensor]:
        """Return each layer's output; the last is the score of each patch."""
        outputs = [self.layers[0](torch.cat([condition, image], 1))]
        for layer in list(self.layers)[1:]:
            outputs.append(layer(nn.functional.leaky_relu(outputs[-1], 0.2)))
        return outputs


@dataclass
class GanTrainer:
    generator: nn.Module
    discriminator: PatchDiscriminator
    generate_batch: Callable[[], GanBatch]

    def run_stage(
        self,
        step_count: int,
        learning_rate: float,
        *,
        adversarial_weight: float,
        sparse_groups: Sequence[ChannelGroup] = (),
        checkpoint: Path | None = None,
    ) -> None:
        """Train with new optimisers, resuming from `checkpoint` if it exists.

        `adversarial_weight` is relative to the pixel loss. `sparse_groups` are penalised, to prepare for pruning.
        """
        generator_optimiser = torch.optim.Adam(self.generator.parameters(), learning_rate, betas=(0.7, 0.99))
        discriminator_optimiser = torch.optim.Adam(self.discriminator.parameters(), learning_rate / 2, (0.5, 0.99))
        components: list[nn.Module | torch.optim.Optimizer] = [
            self.generator,
            self.discriminator,
            generator_optimiser,
            discriminator_optimiser,
        ]
        first_step = 0
        if checkpoint and checkpoint.exists():
            first_step, *states = torch.load(checkpoint, weights_only=True)
            for component, state in zip(components, states, strict=True):
                component.load_state_dict(state)
        # In the first stage, the generator's early output is too poor for a discriminator to help.
        first_adversarial_step = step_count // 5 if sparse_groups else 0

        self.generator.train()
        for step in tqdm(range(first_step, step_count), desc="training", unit="step", disable=None, leave=False):
            rate_factor = min(1.0, (step + 1) / _WARMUP_STEPS, 2.5 * (1 - step / step_count))
            generator_optimiser.param_groups[0]["lr"] = learning_rate * rate_factor
            generator_optimiser.zero_grad()
            discriminator_optimiser.zero_grad()
            batch = self.generate_batch()
            loss = (batch.generated - batch.target).abs().mean()
            if sparse_groups:
                loss = loss + _SPARSITY_WEIGHT * compute_sparsity_penalty(sparse_groups)
            if step >= first_adversarial_step:
                adversarial_loss, discriminator_loss = self._compute_adversarial_losses(batch)
                loss = loss + adversarial_weight * adversarial_loss
                parameters = list(self.discriminator.parameters())
                torch.autograd.backward(discriminator_loss, inputs=parameters, retain_graph=True)
            torch.autograd.backward(loss, inputs=list(self.generator.parameters()))
            generator_optimiser.step()
            discriminator_optimiser.step()
            if checkpoint and ((step + 1) % _CHECKPOINT_INTERVAL_STEPS == 0 or step + 1 == step_count):
                with open_atomic(checkpoint) as file:
                    torch.save([step + 1, *(component.state_dict() for component in components)], file)
        self.generator.eval()

    def _compute_adversarial_losses(self, batch: GanBatch) -> tuple[Tensor, Tensor]:
        """Return the generator's loss and the discriminator's."""
        *real_features, real_scores = self.discriminator(batch.condition, batch.target)
        *fake_features, fake_scores = self.discriminator(batch.condition, batch.generated)
        matching_loss = sum(
            (real.detach() - fake).abs().mean() / real.detach().abs().mean()
            for real, fake in zip(real_features, fake_features, strict=True)
        )
        generator_loss = (fake_scores - 1).square().mean() + matching_loss
        return generator_loss, (real_scores - 1).square().mean() + fake_scores.square().mean()
