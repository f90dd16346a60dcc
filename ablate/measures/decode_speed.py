"""What decoding costs: time, cache and arithmetic intensity."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ablate.errors import UsageError
from ablate.model.cost import cost, counting_flops
from ablate.model.decoding import Decoder
from ablate.model.transformer import Transformer

_STEPS = 16


class CannotReplay(UsageError):
    pass


@dataclass(frozen=True)
class DecodeCost:
    batch: int
    context: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    cache_bytes: int  # as measured, at the model's precision
    flops_per_byte: float  # of one step: its matrix products, over the weights and cache that it has to read


def time_decoding(model: Transformer, batch: int, context: int, repeats: int = 3) -> DecodeCost:
    """The last few tokens of the context are decoded, and the rest is the prompt."""
    device = model.embedding.weight.device
    steps = min(_STEPS, context // 2)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.architecture.vocab_size, (batch, context), generator=generator).to(device)

    prefills, decodes = [], []
    for repeat in range(1 + repeats):
        decoder = Decoder(model, context)
        prefills.append(_seconds(functools.partial(decoder.feed, tokens[:, : context - steps]), device))
        for at in range(context - steps, context - 1):
            step: Callable[[], object] = functools.partial(decoder.feed, tokens[:, at : at + 1])
            if device.type == "cuda" and repeat:  # the first pass warms up, and is not counted
                step = _captured(step).replay
                step()  # the first replay also sends the graph to the card
            decodes.append(_seconds(step, device))
    with counting_flops(model) as flops:
        decoder.feed(tokens[:, -1:])
    costs = cost(model.architecture)
    (vocabulary, width) = model.embedding.weight.shape
    # Of experts, a batch reads at most those of each of its tokens.
    in_layers = min(costs.params_non_embedding, batch * costs.params_active_non_embedding)
    weights = (in_layers + vocabulary * width) * model.embedding.weight.element_size()
    return DecodeCost(
        batch=batch,
        context=context,
        prefill_tokens_per_s=batch * (context - steps) / statistics.median(prefills[1:]),
        decode_tokens_per_s=batch / statistics.median(decodes[steps - 1 :] or prefills),
        cache_bytes=decoder.cache.size(),
        flops_per_byte=flops() / (weights + decoder.cache.size()),
    )


def _captured(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Launched one by one, a step's small kernels take longer to start than to run, whatever the cache's size."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CannotReplay(
            "Decoding is not timed, since a step cannot be replayed as a CUDA graph, as when a part reads a tensor's "
            f"value. Its time would not compare with other arms'. torch says: {str(error).splitlines()[0]}"
        ) from error
    return graph


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began
