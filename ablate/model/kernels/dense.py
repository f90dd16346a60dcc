"""Attention as two plain batched products: the reference for every other kernel."""

from torch import Tensor

from ablate.model.kernels.base import Kernel
from ablate.model.positions import ScoreBias


class Dense(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        return self.attend(q, k, v, self.additive_mask(q, bias, documents))
