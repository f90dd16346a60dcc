"""Loss scaling for fp16, whose small gradients would round to zero (Micikevicius et al. 2018).

It lives on the device, so the host never waits for it and a CUDA graph reads its latest value.
"""

import torch
from torch import Tensor

_FIRST = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.factor = torch.full((), _FIRST, device=device)
        self._good_steps = torch.zeros((), device=device)

    def unscale(self, gradients: list[Tensor]) -> None:
        own_shards = [gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients]
        torch._foreach_mul_(own_shards, 1 / self.factor)

    def skips(self, norm: Tensor) -> Tensor:
        """1 if the scale made the gradients overflow, or else 0. At a scale of 1 an overflow is a divergence."""
        return (~norm.isfinite() & (self.factor > 1)).float()

    def adapt(self, skipped: Tensor) -> None:
        self._good_steps.add_(1).mul_(1 - skipped)
        doubles = self._good_steps >= _STEPS_BEFORE_DOUBLING
        self.factor.mul_((1 - skipped / 2) * (1 + doubles))
        self._good_steps.mul_(~doubles)

    def state(self) -> tuple[float, float]:
        return self.factor.item(), self._good_steps.item()

    def restore(self, factor: float, good_steps: float) -> None:
        self.factor.fill_(factor)
        self._good_steps.fill_(good_steps)


def step_unless(skipped: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer skips by itself. For any other the host has to wait for the answer."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer).update(found_inf=skipped, grad_scale=None)
        optimizer.step()
    elif not skipped.item():
        optimizer.step()
