"""`ablate check`: the faults that make a new part look better than it is, or do nothing at all."""

import importlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ablate.config.planner import Planner, open_planner
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec
from ablate.measures.leaks import MOST_VOCABULARY, SAME, future_leak, perturbed_model, random_tokens, row_leak, shrunk
from ablate.model.architecture import Architecture
from ablate.model.decoding import Decoder
from ablate.model.transformer import Transformer
from ablate.plugins import blame
from ablate.spec import show
from ablate.training.loss import Objective

_Values = dict[str, Any]


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "warning", "failed"]
    detail: str = ""


@dataclass(frozen=True)
class Report:
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]


def check(overrides: Sequence[str] = ()) -> Report:
    """Load any plug-in first, with `ablate.load_plugin`, or define its classes."""
    if isinstance(overrides, str):
        raise UsageError(f"check takes a list of overrides, such as {overrides.split()!r}.")
    return check_with(*open_planner(overrides))


def check_with(planner: Planner, overrides: Sequence[str]) -> Report:
    spec = planner.spec(overrides)
    small = shrunk(spec.sized(MOST_VOCABULARY // 2, spec.train.seq_len, 0))
    shape = [f"model.{key}={getattr(small.model, key)}" for key in ("d_model", "n_layers", "n_heads")]
    default = planner.spec([*shape, f"model.head_dim={max(2, small.model.head_width // 2 * 2)}"])
    checks: dict[str, Callable[[], str | None]] = {
        "no future token leaks in": lambda: future_leak(small),
        "no other row leaks in": lambda: row_leak(small),
        "every parameter gets a finite gradient": lambda: _dead_parameters(small),
        "what differs from the default has an effect": lambda: _idle_settings(small, default),
        "bf16 is close to fp32": lambda: _bf16_gap(small),
        "cached decoding matches": lambda: _cache_gap(small),
        "the optimizer moves every parameter": lambda: _unmoved(small, spec),
    }
    with torch.random.fork_rng(devices=[]):
        results = [_run(name, fault, "failed") for name, fault in checks.items()]
        return Report([*results, _run("it compiles as one graph", lambda: _graph_break(small), "warning")])


def _run(name: str, fault: Callable[[], str | None], severity: Literal["warning", "failed"]) -> Result:
    try:
        detail = fault()
    except Exception as error:
        detail = blame(error) or f"{type(error).__name__}: {error}"
    return Result(name, severity, detail) if detail else Result(name, "passed")


def _backward(model: Transformer) -> Tensor:
    tokens = random_tokens(model.architecture, 4)
    torch.default_generator.manual_seed(0)
    objective: Tensor = Objective(model)(tokens, tokens.roll(-1, 1))[0] / tokens.numel()
    objective.backward()
    return objective.detach()


def _dead_parameters(architecture: Architecture) -> str | None:
    _backward(model := perturbed_model(architecture))
    for name, parameter in model.named_parameters():
        # Softmax ignores what is added to all of a query's scores, as a bias on unrotated keys is.
        idle_by_design = ".k" in name and name.endswith(".bias") and ".mixer." in name
        if parameter.requires_grad and (parameter.grad is None or not (parameter.grad.any() or idle_by_design)):
            return f"{name} gets no gradient."
        if parameter.grad is not None and not parameter.grad.isfinite().all():
            return f"the gradient of {name} is not finite."
    return None


def _idle_settings(architecture: Architecture, default: RunSpec) -> str | None:
    """Each setting is put back alone, so that one with no effect cannot hide behind another."""

    def fingerprint(variant: Architecture) -> Tensor:
        model, tokens = perturbed_model(variant), random_tokens(variant, 2)
        torch.default_generator.manual_seed(0)
        with torch.no_grad():
            objective = Objective(model)(tokens, tokens.roll(-1, 1))[0] / tokens.numel()
            return torch.cat([model(tokens).flatten(), 100 * objective[None]])

    ours = fingerprint(architecture)
    for setting, values in _put_back(architecture.dump(), default.dump(), architecture):
        with suppress(UsageError):  # the default does not go with the rest
            if (fingerprint(Architecture.parse(values)) - ours).abs().max() <= SAME * ours[:-1].abs().max():
                return f"with {setting}, the model computes the same as without it."
    return None


def _put_back(ours: _Values, usual: _Values, architecture: Architecture) -> Iterator[tuple[str, _Values]]:
    for group, part in architecture.groups().items():
        mine, theirs = ours[group], usual[group]
        if mine.get("kind") != theirs.get("kind"):
            yield f"{group}={mine['kind']}", ours | {group: theirs}
            fields = type(part).model_fields
            theirs = {key: field.default for key, field in fields.items() if not field.is_required()}
        for key, value in mine.items():
            if key in theirs and show(value) != show(theirs[key]) and key not in _NO_EFFECT_BY_DESIGN:
                named = f"{group}={key}" if group == "stability" else f"{group}.{key}={show(value)}"
                yield named, ours | {group: mine | {key: theirs[key]}}


_NO_EFFECT_BY_DESIGN = ("kind", "kernel", "eps", "head_dim", "ffn_multiple", "ffn_ratio")


def _bf16_gap(architecture: Architecture) -> str | None:
    model, tokens = perturbed_model(architecture).eval(), random_tokens(architecture, 1)[:, :32]
    with torch.autocast("cpu", torch.bfloat16):
        half = model(tokens)
    half.sum().backward()
    full = model(tokens).detach()
    gap = float(((half.detach() - full).norm(dim=-1) / full.norm(dim=-1)).median())
    return None if gap < 0.1 else f"the logits in bf16 are {gap:.0%} away from those in fp32."


@torch.no_grad()
def _cache_gap(architecture: Architecture) -> str | None:
    model, tokens = perturbed_model(architecture).eval(), random_tokens(architecture, 2)
    full, decoder, prompt = model(tokens), Decoder(model, architecture.seq_len), max(1, architecture.seq_len // 8)
    for stop in range(prompt, architecture.seq_len + 1):
        gap = float((decoder.feed(tokens[:, decoder.cache.position : stop]) - full[:, stop - 1]).abs().max())
        if not gap <= 1e-4 * max(1, float(full.abs().max())):
            return f"at position {stop - 1}, cached logits are {gap:.2g} away from the full forward pass."
    return None


def _unmoved(architecture: Architecture, spec: RunSpec) -> str | None:
    model = perturbed_model(architecture)
    built, before = spec.optimizer._built(model), {name: p.detach().clone() for name, p in model.named_parameters()}
    for _ in range(2):
        _backward(model)
        for optimizer in built:
            optimizer.step()
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            return f"{name} is not finite after two steps."
        if parameter.grad is not None and parameter.grad.abs().max() > 1e-6 and torch.equal(parameter, before[name]):
            return f"two steps leave {name} as it was."
    return None


def _graph_break(architecture: Architecture) -> str | None:
    """Traced, and not compiled to machine code, which is what takes the time."""
    model = perturbed_model(architecture)
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True, dynamic=False)
    try:
        with _hushed():
            model(random_tokens(architecture, 1))
    except importlib.import_module("torch._dynamo.exc").TorchDynamoException as error:
        where = [line.strip() for line in str(error).partition("from user code:")[2].splitlines() if "File " in line]
        return f"{str(error).strip().splitlines()[0]} ({''.join(where[-1:])}). It will train, but more slowly."
    finally:
        torch.compiler.reset()
    return None


@contextmanager
def _hushed() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
