"""The flash-attn package, version 2."""

import importlib
import importlib.util

from torch import Tensor

from ablate.model.kernels.base import Hardware, Kernel, Scoring
from ablate.model.masks import Causal, Window
from ablate.model.positions import ScoreBias


def flash_attn_installed() -> bool:
    # Version 4 installs a package of the same name without this function.
    found = importlib.util.find_spec("flash_attn") is not None
    return found and hasattr(importlib.import_module("flash_attn"), "flash_attn_func")


class Flash(Kernel):
    def __init__(self, scoring: Scoring) -> None:
        super().__init__(scoring)
        self.attend = importlib.import_module("flash_attn").flash_attn_func
        # flash-attn counts the keys before the query's own.
        self.window = (scoring.mask.size - 1, 0) if isinstance(scoring.mask, Window) else (-1, -1)

    @staticmethod
    def obstacle(scoring: Scoring, hardware: Hardware) -> str | None:
        if not (hardware.cuda and hardware.bf16):
            return "needs a GPU and bf16"
        if not hardware.flash_attn:
            return "needs the flash-attn package"
        if type(scoring.mask) not in (Causal, Window) or scoring.biased:
            return "serves only full and windowed attention with no score bias"
        if scoring.cap is not None and scoring.dropout:
            return "cannot combine a soft-cap with dropout"
        return "needs a head dimension of at most 256" if scoring.head_dim > 256 else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: ScoreBias | None) -> Tensor:
        out: Tensor = self.attend(
            q,
            k,
            v,
            dropout_p=self.dropout,
            softmax_scale=self.scoring.scale,
            causal=True,
            window_size=self.window,
            softcap=self.scoring.cap or 0.0,
        )
        return out
