"""What decoding costs: time, cache and arithmetic intensity."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ablate.model.cost import cost
from ablate.model.decoding import Decoder
from ablate.model.transformer import Transformer

_STEPS = 16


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
    from torch.utils.flop_counter import FlopCounterMode

    device, steps = model.embedding.weight.device, min(_STEPS, context // 2)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.architecture.vocab_size, (batch, context), generator=generator).to(device)

    def seconds(feed: Callable[[torch.Tensor], torch.Tensor], part: torch.Tensor) -> float:
        began = time.perf_counter()
        feed(part)[0, 0].item()  # reading a value waits for a GPU
        return time.perf_counter() - began

    prefills, decodes = [], []
    for _ in range(1 + repeats):
        decoder = Decoder(model, context)
        prefills.append(seconds(decoder.feed, tokens[:, : context - steps]))
        decodes += [seconds(decoder.feed, tokens[:, at : at + 1]) for at in range(context - steps, context - 1)]
    with FlopCounterMode(display=False) as counter:
        decoder.feed(tokens[:, -1:])
    costs, (vocabulary, width) = cost(model.architecture), model.embedding.weight.shape
    weights = (costs.params_non_embedding + vocabulary * width) * model.embedding.weight.element_size()
    return DecodeCost(
        batch=batch,
        context=context,
        prefill_tokens_per_s=batch * (context - steps) / statistics.median(prefills[1:]),
        decode_tokens_per_s=batch / statistics.median(decodes[steps - 1 :] or prefills),
        cache_bytes=decoder.cache.size(),
        flops_per_byte=counter.get_total_flops() / (weights + decoder.cache.size()),
    )
