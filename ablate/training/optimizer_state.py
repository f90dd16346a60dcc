"""The optimizers' state as tensors and JSON, by parameter name, so that any number of ranks can load it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ablate.errors import UsageError
from ablate.training.ranks import sharded_like, whole

Number = int | float


@dataclass
class OptimizerState:
    """A key is `PARAMETER/NAME`, and that of a tensor within a nested value `PARAMETER/NAME/COUNT`."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    numbers: dict[str, Number] = field(default_factory=dict)
    nested: dict[str, Any] = field(default_factory=dict)  # anything else, as `_described` gives it
    groups: list[dict[str, Number]] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> "OptimizerState":
        """Every rank must ask for it."""
        state = cls(groups=[_numbers_in(group) for optimizer in optimizers for group in optimizer.param_groups])
        for name, parameter in model.named_parameters():
            for optimizer in optimizers:
                for moment, value in optimizer.state.get(parameter, {}).items():
                    state._add(f"{name}/{moment}", value, parameter)
        return state

    def _add(self, key: str, value: object, parameter: Tensor) -> None:
        # torch's loader gives every tensor but the step its parameter's type, so others have to go round it.
        if isinstance(value, Tensor) and (value.dtype == parameter.dtype or key.endswith("/step")):
            self.tensors[key] = whole(value).to("cpu", copy=True)
        elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < float("inf"):
            self.numbers[key] = value
        else:
            self.nested[key] = self._described(key, value)

    def _described(self, key: str, value: object) -> dict[str, Any]:
        """JSON that says what type each thing has."""
        if isinstance(value, Tensor):
            name = f"{key}/{len(self.tensors)}"
            self.tensors[name] = whole(value).to("cpu", copy=True)
            return {"tensor": name}
        if isinstance(value, float):
            return {"float": repr(float(value))}
        if value is None or isinstance(value, int | str):
            return {"value": value}
        if type(value) in (list, tuple, torch.Size) and isinstance(value, Sequence):
            return {"list" if isinstance(value, list) else "tuple": [self._described(key, item) for item in value]}
        if type(value) is dict:
            return {"dict": [[self._described(key, part) for part in pair] for pair in value.items()]}
        raise UsageError(
            f"The optimizer's {key} holds a {type(value).__name__}. A checkpoint takes tensors, numbers, text and "
            "None, also in plain lists, tuples and dicts."
        )

    def load_into(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        parameters = dict(model.named_parameters())
        tensors = dict(self.tensors)
        plain: dict[Tensor, dict[str, Any]] = {parameter: {} for parameter in parameters.values()}
        nested: dict[Tensor, dict[str, Any]] = {parameter: {} for parameter in parameters.values()}
        for key, description in self.nested.items():
            name, _, moment = key.partition("/")

            def tensor_named(stored: str, parameter: Tensor = parameters[name]) -> Tensor:
                return sharded_like(tensors.pop(stored).to(parameter.device, copy=True), parameter)

            nested[parameters[name]][moment] = _rebuilt(description, tensor_named)
        for key, value in {**self.numbers, **tensors}.items():
            name, _, moment = key.partition("/")
            restored = sharded_like(value.clone(), parameters[name]) if isinstance(value, Tensor) else value
            plain[parameters[name]][moment] = restored
        for optimizer in optimizers:
            held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {index: plain[parameter] for index, parameter in enumerate(held)}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            for parameter in held:
                optimizer.state[parameter].update(nested[parameter])
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for group, numbers in zip(groups, self.groups, strict=False):
            group |= numbers


def _rebuilt(description: dict[str, Any], tensor_named: Callable[[str], Tensor]) -> Any:
    ((kind, content),) = description.items()
    if kind == "tensor":
        return tensor_named(content)
    if kind == "dict":
        return {_rebuilt(key, tensor_named): _rebuilt(value, tensor_named) for key, value in content}
    if kind in ("list", "tuple"):
        items = [_rebuilt(item, tensor_named) for item in content]
        return items if kind == "list" else tuple(items)
    return float(content) if kind == "float" else content


def _numbers_in(group: dict[str, Any]) -> dict[str, Number]:
    """What the optimizer counts there itself, and not its settings, which a fork may change."""
    settings = group.get("settings", {})
    return {key: value for key, value in group.items() if type(value) in (int, float) and settings.get(key) != value}
