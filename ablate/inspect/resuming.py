"""Whether a checkpoint holds all that the model and the optimizer remember."""

import json

import torch
from safetensors.torch import load, save
from torch import Tensor

from ablate.measures.leaks import perturbed_model, random_tokens
from ablate.model.architecture import Architecture
from ablate.optim.optimizers import Optimizer
from ablate.training.loss import Loss
from ablate.training.optimizer_state import OptimizerState

_STEPS_BEFORE, _STEPS_AFTER = 3, 2


class _Training:
    def __init__(self, architecture: Architecture, optimizer: Optimizer) -> None:
        self.model = perturbed_model(architecture)
        self.loss = Loss(self.model)
        self.optimizers = optimizer._built(self.model)

    def step(self, number: int) -> None:
        tokens = random_tokens(self.model.architecture, 2, seed=number)
        torch.default_generator.manual_seed(number)
        (self.loss(tokens, tokens.roll(-1, 1))[0] / tokens.numel()).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.loss.reports.after_step()


def resume_gap(architecture: Architecture, optimizer: Optimizer) -> str | None:
    first = _Training(architecture, optimizer)
    for number in range(_STEPS_BEFORE):
        first.step(number)
    weights = _through_bytes(first.model.state_dict())
    state = OptimizerState.of(first.model, first.optimizers)
    plain = json.loads(json.dumps([state.numbers, state.nested, state.groups]))
    stored = OptimizerState(_through_bytes(state.tensors), *plain)
    later_steps = range(_STEPS_BEFORE, _STEPS_BEFORE + _STEPS_AFTER)
    for number in later_steps:
        first.step(number)

    second = _Training(architecture, optimizer)
    second.model.load_state_dict(weights)
    stored.load_into(second.model, second.optimizers)
    for number in later_steps:
        second.step(number)
    resumed = second.model.state_dict()
    for name, expected in first.model.state_dict().items():
        if not torch.allclose(resumed[name], expected, rtol=1e-5, atol=1e-6, equal_nan=True):
            return (
                f"after a save and a resume, {name} goes on differently. A checkpoint holds parameters, persistent "
                "buffers, the optimizer's state for each parameter, and the numbers in its groups."
            )
    return None


def _through_bytes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return load(save({name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}))
