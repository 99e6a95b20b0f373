"""Muon (Jordan et al., 2024): orthogonalized momentum for convolutions. It converges in few epochs."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

import bench


def _orthogonalize_matrix(matrix: Tensor, steps: int = 3) -> Tensor:
    """Return `matrix` after `steps` Newton-Schulz iterations, which move every singular value towards one."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / (matrix.norm() + 1e-12)
    with bench.fast(matrix.device):
        for _ in range(steps):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


class Muon(Optimizer):
    """An optimizer for filters that are followed by batch norm.

    Such filters are scale-invariant, so a fixed norm replaces weight decay.
    """

    def __init__(self, filters: Iterable[Tensor], lr: float, momentum: float = 0.85) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if "velocity" not in (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].mul_(group["momentum"]).add_(weight.grad)
                nesterov_update = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)
                update = (
                    _orthogonalize_matrix(nesterov_update.reshape(len(weight), -1))
                    .reshape(nesterov_update.shape)
                    .permute(0, 3, 1, 2)
                )
                learning_rate = torch.as_tensor(group["lr"])  # a device tensor if the step is captured
                weight.mul_(math.sqrt(len(weight)) / weight.norm()).addcmul_(update, learning_rate, value=-1)


def create_muon_and_adam(network: nn.Module, muon_lr: float, adam_lr: float = 5e-3) -> list[Optimizer]:
    """Return Muon at `muon_lr` for the bias-free convolutions of `network`, and AdamW at `adam_lr` for the
    rest.
    """
    filters = [m.weight for m in network.modules() if isinstance(m, nn.Conv2d) and m.bias is None]
    other_parameters = [p for p in network.parameters() if not any(p is f for f in filters)]
    adam = AdamW(other_parameters, lr=adam_lr, weight_decay=0.01, fused=True)
    return [Muon(filters, muon_lr), adam] if filters else [adam]
