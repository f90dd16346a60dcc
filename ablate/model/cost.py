"""What an architecture costs, counted without allocating a weight."""

import functools
from dataclasses import dataclass

import torch

from ablate.model.architecture import Architecture
from ablate.model.layer import Branch
from ablate.model.parameters import Role, with_roles
from ablate.model.transformer import Transformer


@dataclass(frozen=True)
class Cost:
    params: int
    params_non_embedding: int  # without the token and position tables and the head
    flops_per_token: int  # matrix products, forward and backward, over the keys that the masks show
    kv_bytes_per_token: float  # a 16-bit cache for one full context, divided by its length


@functools.lru_cache(maxsize=4096)
def cost(architecture: Architecture) -> Cost:
    with torch.device("meta"):
        model = Transformer(architecture, "dense")
    seq_len = architecture.seq_len
    sizes = [(parameter.numel(), role) for _, parameter, role in with_roles(model)]
    params = sum(size for size, _ in sizes)
    embedding = sum(size for size, role in sizes if role in (Role.TOKENS, Role.POSITIONS, Role.HEAD))
    embedding += 0 if model.head_bias is None else model.head_bias.numel()
    branches = [module for module in model.modules() if isinstance(module, Branch)]
    head_flops = 2 * architecture.vocab_size * architecture.model.d_model
    return Cost(
        params=params,
        params_non_embedding=params - embedding,
        flops_per_token=round(3 * (head_flops + sum(branch.forward_flops(seq_len) for branch in branches))),
        kv_bytes_per_token=2 * sum(branch.cached_values(seq_len) for branch in branches) / seq_len,
    )
