"""Which kernel a model uses: a pure function, so it is tested with no GPU."""

from collections.abc import Collection
from typing import Literal

import torch

from ablate.errors import UsageError
from ablate.model.kernels.base import Hardware, Kernel, Scoring
from ablate.model.kernels.blocked import Blocked
from ablate.model.kernels.dense import Dense
from ablate.model.kernels.flash import Flash2, Flash3, Flash4, installed_versions
from ablate.model.kernels.flex import Flex
from ablate.model.kernels.sdpa import Sdpa

KernelChoice = Literal["auto", "dense", "blocked", "sdpa", "flex", "flash", "flash2", "flash3", "flash4"]
KERNELS: dict[str, type[Kernel]] = {"dense": Dense, "blocked": Blocked, "sdpa": Sdpa, "flex": Flex}
KERNELS |= {"flash2": Flash2, "flash3": Flash3, "flash4": Flash4}


def hardware_of(device: torch.device, *, bf16: bool) -> Hardware:
    if device.type != "cuda":
        return Hardware(bf16=bf16)
    return Hardware(True, bf16, torch.cuda.get_device_capability(device)[0], installed_versions())


def choose_kernel(wanted: str, scorings: Collection[Scoring], hardware: Hardware, seq_len: int) -> str:
    """One kernel for all layers: the wanted one, or for `auto` the fastest that can serve them."""
    flashes = [f"flash{version}" for version in sorted(hardware.flash_attn, reverse=True)] or ["flash2"]
    for name in {"auto": _by_speed(scorings, hardware, seq_len), "flash": flashes}.get(wanted, [wanted]):
        obstacle = next(filter(None, (KERNELS[name].obstacle(s, hardware) for s in scorings)), None)
        if obstacle is None:
            return name
    raise UsageError(f"attention.kernel={wanted} {obstacle}. Use attention.kernel=auto.")


def _by_speed(scorings: Collection[Scoring], hardware: Hardware, seq_len: int) -> list[str]:
    if hardware.cuda:
        # Version 3 is made for Hopper and compiles into the block. SDPA's cuDNN kernel is ahead of version 2.
        if all(scoring.plain for scoring in scorings):
            return ["flash3", "flash4", "sdpa", "flash2", "flex", "dense"]
        return ["flash3", "flash4", "flash2", "flex", "sdpa", "dense"]
    # The CPU's fused kernel pays only once the scores outgrow the cache, and later in bf16, where it is slow.
    if all(scoring.plain and not scoring.dropout for scoring in scorings):
        return ["dense" if seq_len <= (512 if hardware.bf16 else 128) else "sdpa"]
    return ["dense" if seq_len <= 256 else "blocked"]
