"""The coordinate check: whether activations and updates keep their size as a model grows (Yang and Hu 2021).

Each size trains for a few steps on random tokens. Norms hide much from the activations, so each matrix is also
measured by itself, at the start and by its update.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ablate.checks.slopes import Coordinates, Quantity, Sizes
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec
from ablate.model.architecture import Architecture
from ablate.model.kernels.base import Kernel
from ablate.model.parameters import Role, Stack, with_roles
from ablate.model.transformer import Transformer
from ablate.spec import key_of
from ablate.training.loss import Loss

WIDTHS = (64, 128, 256, 512)
DEPTHS = (4, 8, 16, 32)
SEEDS = 2
_STEPS = 4
_RATE = 0.001
_VOCABULARY = 64
_ROWS = 1
_LENGTH = 32
_SET_BY_THE_CHECK = ("model.d_model", "model.n_layers", "model.n_heads", "model.head_dim", "optimizer.lr", "init_from")

Measured = dict[tuple[Quantity, str], float]  # by the quantity, and the name of a layer or a matrix


class Planner(Protocol):
    """What turns overrides into a model."""

    def spec(self, overrides: Sequence[str]) -> RunSpec: ...

    def architecture(self, spec: RunSpec, vocab_size: int) -> Architecture: ...


class _Size(NamedTuple):
    width: int
    depth: int


def measure_coordinates(
    planner: Planner, overrides: Sequence[str], axes: Sequence[str] = ("width", "depth")
) -> list[Coordinates]:
    """Against the width, with four heads that widen, and against the depth."""
    if idle := [line for line in overrides if key_of(line) in _SET_BY_THE_CHECK]:
        raise UsageError(f"--coordinates builds and trains its own sizes, so {idle[0]} would be ignored.")
    period = len(planner.architecture(planner.spec(overrides), _VOCABULARY).period())
    least = period * math.ceil(DEPTHS[0] / period)
    depths = [least * depth // DEPTHS[0] for depth in DEPTHS]
    shapes = {
        "width": {width: _Size(width, max(2, period)) for width in WIDTHS},
        "depth": {depth: _Size(WIDTHS[0], depth) for depth in depths},
    }
    with torch.random.fork_rng(devices=[]):
        return [_along(axis, shapes[axis], planner, overrides) for axis in axes]


def _along(axis: str, shapes: dict[int, _Size], planner: Planner, overrides: Sequence[str]) -> Coordinates:
    series: dict[tuple[Quantity, str], list[float]] = defaultdict(list)
    for width, depth in shapes.values():
        size = [f"model.d_model={width}", f"model.n_layers={depth}", "model.n_heads=4", "model.head_dim=null"]
        spec = planner.spec([*overrides, *size, f"train.seq_len={_LENGTH}", f"optimizer.lr={_RATE}"])
        seeds = [_pooled(_of_one_model(spec, seed), depth if axis == "depth" else None) for seed in range(SEEDS)]
        for key in seeds[0]:
            series[key].append(statistics.fmean(found[key] for found in seeds))
    # What only some sizes have, or what starts at zero, has no slope.
    whole = {key: values for key, values in series.items() if len(values) == len(shapes) and 0 not in values}
    sizes = [Sizes(quantity, name, values) for (quantity, name), values in whole.items()]
    return Coordinates(axis, list(shapes), sizes)


def _pooled(found: Measured, depth: int | None) -> Measured:
    """Matrices of one name are pooled over the layers. Against the depth, a layer is known by its place."""
    groups = defaultdict(list)
    places = {f"layer {depth // 2 - 1}": "middle layer", f"layer {depth - 1}": "last layer"} if depth else {}
    for (quantity, name), value in found.items():
        groups[quantity, places.get(name) or re.sub(r"^blocks\.\d+\.", "", name)].append(value)
    # What weighs the stream between the layers is meant to move less in a deeper model.
    left_out = ("layer ", "residual.") if depth else ()
    return {
        (quantity, name): statistics.fmean(values)
        for (quantity, name), values in groups.items()
        if not name.startswith(left_out)
    }


def _of_one_model(spec: RunSpec, seed: int) -> Measured:
    model = Transformer(spec.sized(_VOCABULARY, _LENGTH, 0), "dense", seed)
    optimizers = spec.optimizer._built(model)
    loss = Loss(model)
    torch.default_generator.manual_seed(seed)
    tokens_BT = torch.randint(1, _VOCABULARY, (_ROWS, _LENGTH + 1))
    inputs_BT, targets_BT = tokens_BT[:, :-1], tokens_BT[:, 1:]
    before = _activations(model, inputs_BT)
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    found: Measured = {}
    for step in range(_STEPS):
        objective, _ = loss(inputs_BT, targets_BT)
        (objective / targets_BT.numel()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step == 0:  # later steps partly undo each other, by an amount that no rule decides
            found |= dict(_of_weights(model, weights))
    after = _activations(model, inputs_BT)

    for name in before:
        if name == "attention scores":  # the most that a query and a key of these lengths could score
            found["activation", name] = _rms(before[name])
            continue
        if name != "logits":  # which may shrink at the start, since nothing is aligned with the head yet
            found["activation", name] = _rms(before[name])
        found["change", name] = _rms(after[name] - before[name]) / found.get(("activation", name), 1.0)
    return found


@torch.no_grad()
def _activations(model: Transformer, tokens_BT: Tensor) -> dict[str, Tensor]:
    found = {"embedding": model.embedding(tokens_BT) * model.embedding_scale}
    bounds = []

    def of_scores(kernel: Any, inputs: tuple[Tensor, ...]) -> None:
        q, k, *_ = inputs
        bounds.append(kernel.scoring.scale * q.norm(dim=-1).mean() * k.norm(dim=-1).mean())

    after = model.residual.after

    def of_stream(index: int, x: Tensor, frame: Any) -> Tensor:
        found[f"layer {index}"] = x
        return after(index, x, frame)

    with ExitStack() as stack:
        for kernel in (module for module in model.modules() if isinstance(module, Kernel)):
            stack.enter_context(kernel.register_forward_pre_hook(of_scores))
        model.residual.__dict__["after"] = of_stream
        stack.callback(model.residual.__dict__.pop, "after")
        found["logits"] = model.eval()(tokens_BT)
    model.train()
    return found | ({"attention scores": torch.stack(bounds)} if bounds else {})


@torch.no_grad()
def _of_weights(model: Transformer, before: dict[str, Tensor]) -> Iterator[tuple[tuple[Quantity, str], float]]:
    for name, parameter, role in with_roles(model):
        owner = model.get_submodule(name.rpartition(".")[0])
        first = before[name]
        update = parameter - before[name]
        label = name.removesuffix(".weight")
        if parameter.ndim < 2 or isinstance(owner, nn.Embedding) or (isinstance(owner, Stack) and role is Role.OWN):
            if role is not Role.OWN or first.all():  # a gain. Some biases have no gradient but rounding
                yield ("update", label), _rms(update)
            continue
        if not isinstance(owner, Stack):
            first, update = first.flatten(1), update.flatten(1)
        rows, columns = first.shape[-2:]
        # A hidden matrix sums inputs that are unrelated to it at first. The head is sized for aligned ones.
        scale = model.logit_scale if role is Role.HEAD else 1.0
        yield ("weight", label), _rms(first) * (columns * scale if role is Role.HEAD else math.sqrt(columns))
        # The most that the update can change its outputs, for inputs of size 1.
        yield ("update", label), _spectral_norm(update) * math.sqrt(columns / rows) * scale


def _rms(values: Tensor) -> float:
    return float(values.float().square().mean().sqrt())


def _spectral_norm(matrices: Tensor) -> float:
    if not matrices.isfinite().all():
        return math.inf
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT
    return float(torch.linalg.eigvalsh(wide @ wide.mT)[..., -1].clamp(min=0).sqrt().mean())
