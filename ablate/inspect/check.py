"""`ablate check`: the faults that make a new part look better than it is, or do nothing at all."""

import importlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ablate.analysis.coordinates import TITLES, Coordinates
from ablate.config.planner import Planner, default_design, open_planner
from ablate.errors import UsageError
from ablate.inspect.resuming import resume_gap
from ablate.jobs.run_spec import RunSpec
from ablate.measures.idle import idle_settings
from ablate.measures.leaks import (
    FEW_LAYERS,
    MOST_VOCABULARY,
    future_leak,
    perturbed_model,
    random_tokens,
    row_leak,
    shrunk,
)
from ablate.model.architecture import Architecture
from ablate.model.cost import counted, measured
from ablate.model.decoding import Decoder
from ablate.model.transformer import Transformer
from ablate.plugins import blame
from ablate.training.loss import Loss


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
    architecture = spec.sized(MOST_VOCABULARY // 2, spec.train.seq_len, 0)
    small = shrunk(architecture)
    shallow = shrunk(architecture, FEW_LAYERS)
    checks: dict[str, Callable[[], str | None]] = {
        "no future token leaks in": lambda: future_leak(architecture),
        "no other row leaks in": lambda: row_leak(small),
        "every parameter gets a finite gradient": lambda: _dead_parameters(small),
        "what differs from the default has an effect": lambda: _idle_setting(small),
        "bf16 is close to fp32": lambda: _bf16_gap(shallow),  # since depth amplifies any rounding
        "cached decoding matches": lambda: _cache_gap(small),
        "the optimizer moves every parameter": lambda: _unmoved(small, spec),
        "a saved run resumes exactly": lambda: resume_gap(shallow, spec.optimizer),
    }
    if is_static := architecture.is_static():
        checks["its FLOPs and its cache are what it says"] = lambda: _miscounted(shallow)
    with torch.random.fork_rng(devices=[]):
        results = [_run(name, fault, "failed") for name, fault in checks.items()]
        whole = _run("it compiles as one graph", lambda: _graph_break(shallow), "failed" if is_static else "warning")
    return Report([*results, whole])


def judge_coordinates(measured: Sequence[Coordinates], spec: RunSpec) -> Report:
    """muP makes no promise about the depth, so there it only gets warnings."""
    results = []
    for coordinates in measured:
        is_excused = coordinates.axis == "depth" and spec.parametrization.kind == "mup"
        for quantity, title in TITLES.items():
            name = f"{title}, against the {coordinates.axis}"
            fault = coordinates.fault(quantity)
            if fault and is_excused:
                results.append(Result(name, "warning", f"{fault} parametrization=completep also covers the depth."))
            else:
                results.append(Result(name, "failed", fault) if fault else Result(name, "passed"))
    return Report(results)


def _run(name: str, fault: Callable[[], str | None], severity: Literal["warning", "failed"]) -> Result:
    try:
        detail = fault()
    except Exception as error:
        detail = blame(error) or f"{type(error).__name__}: {error}"
    return Result(name, severity, detail) if detail else Result(name, "passed")


def _backward(model: Transformer) -> Tensor:
    tokens = random_tokens(model.architecture, 4)
    torch.default_generator.manual_seed(0)
    objective: Tensor = Loss(model)(tokens, tokens.roll(-1, 1))[0] / tokens.numel()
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


def _idle_setting(architecture: Architecture) -> str | None:
    for setting in idle_settings(architecture, default_design, with_gradient=True):
        return f"with {setting.name}, the model computes the same as without it."
    return None


def _miscounted(architecture: Architecture) -> str | None:
    stated, found = counted(architecture), measured(architecture)
    for name in ("flops_per_token", "kv_bytes_per_token"):
        if not math.isclose(getattr(stated, name), getattr(found, name), rel_tol=0.01):
            return (
                f"with static=True, {name} is taken to be {getattr(stated, name):,.0f}, and a pass shows "
                f"{getattr(found, name):,.0f}. Give the module forward_flops and cache_bytes, or leave out static=True."
            )
    return None


def _bf16_gap(architecture: Architecture) -> str | None:
    model = perturbed_model(architecture).eval()
    tokens = random_tokens(architecture, 1)[:, :32]
    with torch.autocast("cpu", torch.bfloat16):
        half = model(tokens)
    half.sum().backward()
    full = model(tokens).detach()
    gap = float(((half.detach() - full).norm(dim=-1) / full.norm(dim=-1)).median())
    return None if gap < 0.1 else f"the logits in bf16 are {gap:.0%} away from those in fp32."


@torch.no_grad()
def _cache_gap(architecture: Architecture) -> str | None:
    model = perturbed_model(architecture).eval()
    tokens = random_tokens(architecture, 2)
    full = model(tokens)
    decoder = Decoder(model, architecture.seq_len)
    prompt = max(1, architecture.seq_len // 8)
    for stop in range(prompt, architecture.seq_len + 1):
        gap = float((decoder.feed(tokens[:, decoder.cache.position : stop]) - full[:, stop - 1]).abs().max())
        if not gap <= 1e-4 * max(1, float(full.abs().max())):
            return f"at position {stop - 1}, cached logits are {gap:.2g} away from the full forward pass."
    return None


def _unmoved(architecture: Architecture, spec: RunSpec) -> str | None:
    model = perturbed_model(architecture)
    built = spec.optimizer._built(model)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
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
        outcome = "Leave out static=True." if architecture.is_static() else "It will train, but more slowly."
        return f"{str(error).strip().splitlines()[0]} ({''.join(where[-1:])}). {outcome}"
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
