"""Decoding with a cache. Shapes: B batch, T positions, V vocabulary."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ablate.errors import UsageError
from ablate.model.frame import Cache, Frame
from ablate.model.layer import Branch, mixers_in
from ablate.model.transformer import Head, Transformer


class Decoder:
    """Feed it a prompt and then each new token, up to `capacity` in all."""

    def __init__(self, model: Transformer, capacity: int) -> None:
        model.check_length(capacity)
        self.model, self.cache = model, Cache(capacity)
        self._forgetful = [mixer for mixer in mixers_in(model) if not mixer.caches]
        self._seen: list[Tensor] = []
        self._head: Head | None = None

    @torch.no_grad()
    def feed(self, tokens_BT: Tensor) -> Tensor:
        """The logits after the last of these tokens, (B, V)."""
        if self.cache.position + tokens_BT.shape[1] > self.cache.capacity:
            raise UsageError(f"The cache was made for {self.cache.capacity} tokens, and is full.")
        with ExitStack() as stack:
            for mixer in self._forgetful:
                stack.enter_context(_seeing_all_inputs(mixer, lambda: self._seen[0]))
            for part in tokens_BT.split(1, dim=1) if self._seen else [tokens_BT]:
                self._seen = [torch.cat([*self._seen, part], 1)]
                if self._forgetful and self.cache.layers_share:  # such a mixer needs what is shared of every token
                    self.cache = Cache(self.cache.capacity)
                stream = self.model.stream(self._seen[0], self.cache)
                self.cache.position = self._seen[0].shape[1]
        self._head = self._head or self.model.padded_head()
        return self.model.logits(stream[:, -1], self._head)


@contextmanager
def _seeing_all_inputs(mixer: Branch, all_tokens: Callable[[], Tensor]) -> Iterator[None]:
    """Right for any causal mixer, at the cost of running it over the whole sequence for each token."""
    known = 0

    def before(module: nn.Module, inputs: tuple[Tensor, Frame]) -> tuple[Tensor, Frame]:
        nonlocal known
        x, frame = inputs
        assert frame.cache is not None
        known = frame.cache.position
        x = torch.cat([*frame.cache.get(mixer, ()), x], 1)
        frame.cache[mixer] = (x,)
        return x, frame._replace(positions=torch.arange(x.shape[1], device=x.device), cache=None, tokens=all_tokens())

    with (
        mixer.register_forward_pre_hook(before),
        mixer.register_forward_hook(lambda module, inputs, update: update[:, known:]),
    ):
        yield


def generate(
    model: Transformer, prompt: list[int], count: int, temperature: float, top_k: int | None, seed: int, vocab_size: int
) -> Iterator[int]:
    """`count` tokens below `vocab_size`. At temperature 0 each is the likeliest."""
    decoder = Decoder(model, len(prompt) + count - 1)
    generator = torch.Generator().manual_seed(seed)
    tokens = prompt
    for _ in range(count):
        tokens_BT = torch.tensor([tokens], device=model.embedding.weight.device)
        logits_V = decoder.feed(tokens_BT)[0, :vocab_size].cpu()
        candidates = min(top_k or len(logits_V), len(logits_V)) if temperature else 1
        best, ids = logits_V.topk(candidates)
        weights = ((best.double() - best[0]) / (temperature or 1)).softmax(0)
        tokens = [int(ids[weights.multinomial(1, generator=generator)])]
        yield tokens[0]
