"""What an architecture costs, counted without allocating a weight."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ablate.model.architecture import Architecture
from ablate.model.decoding import Decoder
from ablate.model.kernels.base import Kernel
from ablate.model.layer import Branch
from ablate.model.parameters import Role, with_roles
from ablate.model.transformer import Transformer
from ablate.spec import is_built_in


@dataclass(frozen=True)
class Cost:
    params: int
    params_non_embedding: int  # without the token and position tables and the head
    flops_per_token: int  # matrix products, forward and backward, over the keys that the masks show
    kv_bytes_per_token: float  # a 16-bit cache for one full context, divided by its length


@functools.lru_cache(maxsize=4096)
def cost(architecture: Architecture) -> Cost:
    return _counted(architecture) if architecture.built_in else _measured(architecture)


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in Transformer(architecture, "dense").state_dict().items()}


def _counted(architecture: Architecture) -> Cost:
    with torch.device("meta"):
        model = Transformer(architecture, "dense")
    branches, seq_len = [module for module in model.modules() if isinstance(module, Branch)], architecture.seq_len
    return _with_parameters(
        model,
        sum(branch.forward_flops(seq_len) for branch in branches),
        sum(branch.cache_bytes(seq_len) for branch in branches),
    )


def _with_parameters(model: Transformer, layer_flops: float, cache_bytes: float) -> Cost:
    architecture = model.architecture
    sizes = [(parameter.numel(), role) for _, parameter, role in with_roles(model)]
    params = sum(size for size, _ in sizes)
    embedding = sum(size for size, role in sizes if role in (Role.TOKENS, Role.POSITIONS, Role.HEAD))
    embedding += 0 if model.head_bias is None else model.head_bias.numel()
    return Cost(
        params=params,
        params_non_embedding=params - embedding,
        flops_per_token=round(3 * (2 * architecture.vocab_size * architecture.model.d_model + layer_flops)),
        kv_bytes_per_token=cache_bytes / architecture.seq_len,
    )


def _measured(architecture: Architecture) -> Cost:
    """By running it, on tensors with no values unless a part branches on them, as a router does."""
    try:
        with torch.device("meta"):
            return _run(Transformer(architecture, "dense"))
    except (RuntimeError, NotImplementedError):
        with one_thread():
            return _run(Transformer(architecture, "dense", seed=0))


def _run(model: Transformer) -> Cost:
    from torch.utils.flop_counter import FlopCounterMode

    seq_len, hidden = model.architecture.seq_len, 0.0

    def discount(kernel: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """The dense kernel also multiplies by the keys that the mask hides."""
        nonlocal hidden
        assert isinstance(kernel, Kernel)
        length, heads, width = inputs[0].shape[1:]
        hidden += 2 * length * heads * (width + output.shape[-1]) * (length - kernel.scoring.mask.mean_keys(length))

    tokens = torch.arange(seq_len)[None] % model.architecture.vocab_size
    with ExitStack() as stack, torch.no_grad(), FlopCounterMode(display=False) as counter:
        for kernel in (module for module in model.modules() if isinstance(module, Kernel)):
            stack.enter_context(kernel.register_forward_hook(discount))
        model.eval().stream(tokens)
    (decoder := Decoder(model, seq_len)).feed(tokens)
    own_count = [module for module in decoder.cache if isinstance(module, Branch) and is_built_in(module)]
    cached = sum(branch.cache_bytes(seq_len) for branch in own_count if branch.caches and decoder.cache.pop(branch))
    return _with_parameters(model, (counter.get_total_flops() - hidden) / seq_len, cached + decoder.cache.size() / 2)


@contextmanager
def one_thread() -> Iterator[None]:
    """For computing in a launcher: once it has started torch's threads, its forks hang."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
