"""Muon's update. torch's own always works in bf16, which a CPU without it emulates five times slower than a step."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2


class MuonOptimizer(torch.optim.Optimizer):
    orthogonalizes = True
    # As torch's fused optimizers do, it skips a step by this tensor, so that the host need not read it.
    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in (p for p in group["params"] if p.grad is not None):
                by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                momenta = torch.stack([self._nesterov(p, group["momentum"]) for p in parameters])
                updates = orthogonalized(momenta.flatten(0, -3)).reshape(momenta.shape)  # each expert by itself
                kept: Tensor | float = 1 - group["lr"] * group["weight_decay"]
                if self.found_inf is not None:
                    kept = torch.where(self.found_inf > 0, 1.0, kept)
                    updates = updates * (self.found_inf == 0)
                for parameter, update in zip(parameters, updates, strict=True):
                    parameter.mul_(kept)
                    parameter.add_(update, alpha=-group["lr"] * _ADAMW_RMS * max(shape[-2:]) ** 0.5)

    def _nesterov(self, parameter: Tensor, momentum: float) -> Tensor:
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        gradient, average = parameter.grad, state["momentum_buffer"]
        if self.found_inf is not None:  # which leaves the average as it is
            gradient = torch.where(self.found_inf > 0, average, gradient)
        return gradient.lerp(average.lerp_(gradient, 1 - momentum), momentum)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring every singular value near 1, in bf16 on a GPU that has it."""
    tall = matrices.shape[1] > matrices.shape[2]
    a, b, c = _QUINTIC
    has_bf16 = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    x = (matrices.mT if tall else matrices).to(torch.bfloat16 if has_bf16 else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
