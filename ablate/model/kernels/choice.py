"""Which kernel a model uses: a pure function, so it is tested with no GPU."""

from collections.abc import Collection
from typing import Literal

from ablate.errors import UsageError
from ablate.model.kernels.base import Hardware, Kernel, Scoring
from ablate.model.kernels.dense import Dense
from ablate.model.kernels.flash import Flash, flash_attn_installed
from ablate.model.kernels.flex import Flex
from ablate.model.kernels.sdpa import Sdpa

KernelChoice = Literal["auto", "dense", "sdpa", "flex", "flash"]
KERNELS: dict[str, type[Kernel]] = {"dense": Dense, "sdpa": Sdpa, "flex": Flex, "flash": Flash}


def available_hardware(*, cuda: bool, bf16: bool) -> Hardware:
    return Hardware(cuda=cuda, bf16=bf16, flash_attn=cuda and flash_attn_installed())


def choose_kernel(wanted: str, scorings: Collection[Scoring], hardware: Hardware, seq_len: int) -> str:
    """One kernel for all layers: the wanted one, or for `auto` the fastest that can serve them."""
    for name in _by_speed(scorings, hardware, seq_len) if wanted == "auto" else [wanted]:
        obstacle = next(filter(None, (KERNELS[name].obstacle(s, hardware) for s in scorings)), None)
        if obstacle is None:
            return name
    raise UsageError(f"attention.kernel={wanted} {obstacle}. Use attention.kernel=auto.")


def _by_speed(scorings: Collection[Scoring], hardware: Hardware, seq_len: int) -> list[str]:
    if hardware.cuda:
        plain = all(scoring.plain for scoring in scorings)
        return ["sdpa", "flash", "flex", "dense"] if plain else ["flash", "flex", "sdpa", "dense"]
    # The CPU's fused kernel pays only once the scores outgrow the cache, and later in bf16, where it is slow.
    return ["dense"] if seq_len <= (512 if hardware.bf16 else 128) else ["sdpa", "dense"]
