"""A causal short convolution before attention, as in Canon layers (Allen-Zhu 2025).

ablate check --plugin examples/short_conv.py attention=short_conv
ablate sweep examples/short_conv.yaml
"""

import torch
import torch.nn.functional as F
from torch import nn

import ablate


class ShortConv(ablate.MultiHead, kind="short_conv"):
    """Attention on x + conv(x), where each channel sees its last `width` values."""

    width: int = 4

    def build(self, layer: ablate.Layer) -> nn.Module:
        return ConvThenAttend(layer.shape.d_model, self.width, super().build(layer))


class ConvThenAttend(ablate.Branch):
    wraps = "attention"  # so that the attention starts from the same weights as the baseline's

    def __init__(self, channels: int, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, width, groups=channels, bias=False)
        self.attention = attention
        self.weight_decay = {"conv.weight": False}

    def forward(self, x: torch.Tensor, frame: ablate.Frame) -> torch.Tensor:
        past = F.pad(x.mT, (self.conv.kernel_size[0] - 1, 0))  # on the left only, or the future leaks in
        return self.attention(x + self.conv(past).mT, frame)
