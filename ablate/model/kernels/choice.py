"""Which kernel a model uses: a pure function, so it is tested with no GPU."""

from collections.abc import Collection, Iterator
from typing import Literal

import torch

from ablate.errors import UsageError
from ablate.model.kernels.base import Hardware, Kernel, Scoring
from ablate.model.kernels.compiler import compile_obstacle
from ablate.model.kernels.flash import Flash2, Flash3, Flash4, installed_versions
from ablate.model.kernels.flex import Flex
from ablate.model.kernels.sdpa import Blocked, Dense, Sdpa

KernelChoice = Literal["auto", "dense", "blocked", "sdpa", "flex", "flash", "flash2", "flash3", "flash4"]
KERNELS: dict[str, type[Kernel]] = {"dense": Dense, "blocked": Blocked, "sdpa": Sdpa, "flex": Flex}
KERNELS |= {"flash2": Flash2, "flash3": Flash3, "flash4": Flash4}


def hardware_of(device: torch.device, precision: str) -> Hardware:
    if device.type != "cuda":
        return Hardware(bf16=precision == "bf16", fp16=precision == "fp16")
    return Hardware(
        cuda=True,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        generation=torch.cuda.get_device_capability(device)[0],
        flash_attn=installed_versions(),
        cannot_compile=compile_obstacle(cuda=True),
    )


def choose_kernel(wanted: str, scorings: Collection[Scoring], hardware: Hardware, seq_len: int) -> str:
    """One kernel for all layers: the wanted one, or for `auto` the fastest that can serve them."""
    return next(usable_kernels(wanted, scorings, hardware, seq_len))


def usable_kernels(wanted: str, scorings: Collection[Scoring], hardware: Hardware, seq_len: int) -> Iterator[str]:
    """The kernels that `wanted` stands for and that can serve every layer, the fastest first. There is at least one."""
    flashes = [f"flash{version}" for version in sorted(hardware.flash_attn, reverse=True)] or ["flash2"]
    names = {"auto": _by_speed(scorings, hardware, seq_len), "flash": flashes}.get(wanted, [wanted])
    obstacles = {
        name: next(filter(None, (KERNELS[name].obstacle(scoring, hardware) for scoring in scorings)), None)
        for name in names
    }
    if all(obstacles.values()):
        raise UsageError(f"attention.kernel={wanted} {obstacles[names[-1]]}. Use attention.kernel=auto.")
    return (name for name in names if obstacles[name] is None)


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
