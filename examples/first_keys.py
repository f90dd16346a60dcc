"""Across layers: each layer mixes the first layer's keys into its own, as a value residual does with values.

ablate check --plugin examples/first_keys.py attention=first_keys
"""

import torch
from torch import Tensor, nn

import ablate


class FirstKeys(ablate.MultiHead, kind="first_keys", static=True):
    share: float = 0.5  # at the start; it is trained

    def build_qkv_hook(self, layer: ablate.Layer) -> nn.Module:
        return Lend() if layer.index == 0 else Mix(self.share)


class Lend(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, frame: ablate.Frame) -> tuple[Tensor, Tensor, Tensor]:
        frame.shared["first_keys"] = k
        return q, k, v


class Mix(nn.Module):
    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.tensor([share]))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, frame: ablate.Frame) -> tuple[Tensor, Tensor, Tensor]:
        self.metrics = {"first_keys_share": self.share.clone()}  # the report plots it for each layer
        mixed = k + self.share * (frame.shared["first_keys"] - k)
        return q, mixed.type_as(k), v
