"""torch's scaled_dot_product_attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ablate.model.kernels.base import Hardware, Kernel, Scoring, equally_wide
from ablate.model.positions import ScoreBias

_WIDEST_GROUPED_HEAD = 192  # that the flash kernel trains on every card


class Sdpa(Kernel):
    _has_flash_kernel = False

    @classmethod
    def obstacle(cls, scoring: Scoring, hardware: Hardware) -> str | None:
        if scoring.cap is not None:
            return "has no soft-cap"
        if scoring.sinks:
            return "has no attention sinks"
        if hardware.cuda and scoring.head_dim % 8:
            return "needs a head dimension that is a multiple of 8 on a GPU"
        return None

    def prepare(self, seq_len: int, device: torch.device) -> None:
        self._has_flash_kernel = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None, documents: Tensor | None) -> Tensor:
        mask = None if self.scoring.plain else self.additive_mask(q, bias, documents).type_as(v)
        group, width = q.shape[2] // k.shape[2], v.shape[-1]
        q, k, v = equally_wide(q, k, v)
        # The memory-efficient kernel, the only fused one for fp32 and for masks, has no GQA of its own.
        is_for_flash = self._has_flash_kernel and mask is None and v.dtype != torch.float32
        shares_heads = group > 1 and is_for_flash and v.shape[-1] <= _WIDEST_GROUPED_HEAD
        if group > 1 and not shares_heads:
            k = k.repeat_interleave(group, dim=2)
            v = v.repeat_interleave(group, dim=2)
        with sdpa_kernel(backends(q.is_cuda, masked=mask is not None, dropout=self.dropout > 0)):
            return F.scaled_dot_product_attention(
                q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                attn_mask=mask,
                is_causal=mask is None,
                dropout_p=self.dropout,
                scale=self.scoring.scale,
                enable_gqa=shares_heads,
            ).transpose(1, 2)[..., :width]


def backends(cuda: bool, *, masked: bool, dropout: bool) -> list[SDPBackend]:
    """On a GPU the unfused math kernel is left out, so that SDPA raises instead of dropping to it."""
    if not cuda:
        return [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    # cuDNN can give NaN gradients with a mask, and rounds dropout to sixteenths.
    return fused if masked or dropout else [SDPBackend.CUDNN_ATTENTION, *fused]
