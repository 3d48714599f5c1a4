"""Muon in f32. The one in torch takes no stacks of experts, and its bf16 is slow on a CPU."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised for each matrix of a parameter [..., out, in]."""

    def __init__(self, params: ParamsT, weight_decay: float) -> None:
        super().__init__(params, {"lr": 0.0, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = _orthogonalise(weight.grad.lerp(average, group["momentum"]))
                # This scale gives the update the RMS of Adam's, so that rates compare.
                scale = 0.2 * max(weight.shape[-2:]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * scale)


def _orthogonalise(x: Tensor) -> Tensor:
    """Push every singular value towards 1 by Newton-Schulz iteration."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x
