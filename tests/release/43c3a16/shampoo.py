"""An optimizer with nested state: Shampoo (Gupta et al. 2018) on the hidden matrices, and AdamW on the rest.

ablate check --plugin examples/shampoo.py optimizer=shampoo
"""

import torch

import ablate


class Shampoo(ablate.Optimizer, kind="shampoo"):
    def build(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        hidden = {ablate.Role.HIDDEN, ablate.Role.RESIDUAL}
        rest = torch.optim.AdamW(self.groups(model, set(ablate.Role) - hidden))
        return [Preconditioned(self.groups(model, hidden), {}), rest]


class Preconditioned(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for matrix in (parameter for parameter in group["params"] if parameter.grad is not None):
                sides = self.state[matrix].setdefault("sides", [{"gram": 0}, {"gram": 0}])
                update = matrix.grad
                for side, gradient in zip(sides, (matrix.grad, matrix.grad.mT), strict=True):
                    side["gram"] = 0.95 * side["gram"] + gradient @ gradient.mT
                    values, vectors = torch.linalg.eigh(side["gram"])
                    scales = (values.clamp(min=0) + 1e-4 * values.max() + 1e-30)[..., None, :] ** -0.25
                    update = (vectors * scales @ vectors.mT @ update).mT  # and so on to the other side
                update = 0.2 * update / update.square().mean().sqrt().clamp(min=1e-12)  # about AdamW's size
                matrix.add_(update + group["weight_decay"] * matrix, alpha=-group["lr"])
