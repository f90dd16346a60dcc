"""Whether a model can see what it is to predict, found on a shrunk copy with random weights."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.cost import one_thread
from ablate.model.kernels.base import Hardware
from ablate.model.transformer import Transformer
from ablate.spec import derive_seed
from ablate.training.memory import check_weights_fit

SAME = 1e-5  # of the logits' scale; a router's uneven products round differently
MOST_VOCABULARY = 512
_MOST_TOKENS, _MOST_WIDTH = 128, 256


@functools.lru_cache(maxsize=4096)
def leak_in(architecture: Architecture) -> str | None:
    """The leak that a sweep looks for before it trains an arm, if there is one."""
    with one_thread(), torch.random.fork_rng(devices=[]):
        small = shrunk(architecture)
        return future_leak(small) or row_leak(small)


def shrunk(architecture: Architecture) -> Architecture:
    """Every kind of layer and every setting, at a size that takes no time: its heads, but fewer inputs to them."""
    values, shape = architecture.dump(), architecture.model
    values["model"] |= {"n_layers": min(shape.n_layers, max(2, len(architecture.period())))}
    if architecture.built_in and shape.d_model > _MOST_WIDTH:  # a plug-in's fields may depend on the width
        values["model"] |= {
            "d_model": _MOST_WIDTH,
            "head_dim": min(shape.head_width, _MOST_WIDTH),
            "ffn_multiple": None,
        }
    if architecture.seq_len > (length := _MOST_TOKENS // 2 if architecture.built_in else _MOST_TOKENS):
        values["seq_len"] = length
        for key in ("window", "stride"):
            if values["pattern"].get(key):
                values["pattern"][key] = min(values["pattern"][key], length // 4)
    small = Architecture.parse(values | {"vocab_size": min(architecture.vocab_size, MOST_VOCABULARY), "separator": 0})
    check_weights_fit(small, torch.device("cpu"), bytes_each=16)
    return small


def perturbed_model(architecture: Architecture) -> Transformer:
    """A model with every parameter moved off its first value, since a gate at zero hides what is behind it."""
    model = Transformer(architecture, architecture.kernel(Hardware(), wanted="auto"), seed=0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(derive_seed("check", name)))
            parameter.add_(noise, alpha=0.3 * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1))
    return model


def random_tokens(architecture: Architecture, rows: int, seed: int = 0) -> Tensor:
    length, generator = architecture.seq_len, torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, architecture.vocab_size, (rows, length), generator=generator)
    tokens[:, length // 3] = 0  # a second document
    return tokens


@torch.no_grad()
def _moved(architecture: Architecture, before: Tensor, after: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Where the logits differ, with dropout drawn alike. Batch statistics leak only in training."""
    model = perturbed_model(architecture)
    for mode in ("training", "evaluation"):
        logits = []
        for tokens in (before, after):
            torch.default_generator.manual_seed(0)
            logits.append(model.train(mode == "training")(tokens))
        if not logits[0].isfinite().all():
            raise UsageError("the logits are not finite at the first step.")
        yield mode, ~((logits[0] - logits[1]).abs().amax(-1) <= SAME * logits[0].abs().max())


def future_leak(architecture: Architecture) -> str | None:
    length = architecture.seq_len
    cuts = sorted({min(max(1, cut), length - 1) for cut in (1, 2, length // 3 + 2, length // 2 + 1, length - 1)})
    before = random_tokens(architecture, len(cuts))
    later = torch.arange(length) >= torch.tensor(cuts)[:, None]
    after = torch.where(later, (before + 1) % architecture.vocab_size, before)
    for mode, moved in _moved(architecture, before, after):
        for row, position in (moved & ~later).nonzero().tolist()[-1:]:
            # Other rows changed too, and they may be the cause.
            alone = torch.where(torch.arange(len(cuts))[:, None] == row, after, before)
            if any(changed[row, position] for _, changed in _moved(architecture, before, alone)):
                return f"in {mode}, changing the tokens from position {cuts[row]} on moves the logits at {position}."
    return None


def row_leak(architecture: Architecture) -> str | None:
    before, others = random_tokens(architecture, 3), random_tokens(architecture, 3, seed=1)
    after = torch.stack([others[0], before[1], others[2]])
    for mode, moved in _moved(architecture, before, after):
        if moved[1].any():
            return f"in {mode}, changing other rows of the batch moves this row's logits."
    return None
