"""Muon (Jordan et al. 2024) for matrices and AdamW for other parameters. It converges faster than AdamW alone.

`torch.optim.Muon` orthogonalises in bfloat16, which is 30 times slower on processors without that type.
"""

import torch
from torch import Tensor, nn

_MAX_GRADIENT_NORM = 1.0
_NEWTON_SCHULZ_ITERATIONS = 5
_WARMUP_STEPS = 30


class MuonOptimiser:
    def __init__(self, module: nn.Module, weight_decay: float) -> None:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._module = module
        self._weight_decay = weight_decay
        self._momenta = {weight: torch.zeros_like(weight) for weight in weights if weight.ndim == 2}
        self._adam = torch.optim.AdamW([weight for weight in weights if weight.ndim != 2], weight_decay=0)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients and clear them."""
        nn.utils.clip_grad_norm_(self._module.parameters(), _MAX_GRADIENT_NORM)
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                momentum.lerp_(weight.grad, 0.07)
                direction = _orthogonalise_matrix(weight.grad.lerp(momentum, 0.93))  # Nesterov momentum
                weight.mul_(1 - learning_rate * self._weight_decay)
                weight.sub_(direction, alpha=learning_rate * 0.2 * max(weight.shape) ** 0.5)
        self._module.zero_grad()


def compute_learning_rate(peak_rate: float, step: int, step_count: int, hold_fraction: float = 0.4) -> float:
    """A linear warm-up, `peak_rate` until `hold_fraction` of the steps, then a linear decay to zero."""
    return peak_rate * min((step + 1) / _WARMUP_STEPS, 1, (1 - step / step_count) / (1 - hold_fraction))


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Approximate the nearest matrix whose singular values are all 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
