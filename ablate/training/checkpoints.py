"""Checkpoints: safetensors and JSON, each written whole or not at all."""

import logging
import re
from pathlib import Path
from typing import Any

from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ablate.errors import UsageError
from ablate.records.files import Damaged, Stored, remove, staged
from ablate.records.run import Row, RunFolder
from ablate.spec import is_built_in
from ablate.training.loop import Trainer
from ablate.training.ranks import sharded_like, whole

log = logging.getLogger(__name__)

_KEPT_WHILE_TRAINING = 3


class State(Stored):
    """state.json. Batches, dropout and the rate follow from the step."""

    step: int
    row: Row  # the step's metrics, in case their line in metrics.jsonl is torn
    # Of a plug-in's optimizer: the plain numbers in its state, by `PARAMETER/NAME`, and in each of its groups.
    numbers: dict[str, int | float] = Field(default_factory=dict)
    groups: list[dict[str, int | float]] = Field(default_factory=list)
    loss_scale: tuple[float, float] | None = None  # in fp16: the factor, and the steps since it changed


class Checkpoints:
    """Every rank calls these methods, and the leader alone writes."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.path, self.steps = folder.checkpoint, folder.checkpoint_steps

    def save(self, trainer: Trainer, row: Row) -> None:
        weights, state = _weights(trainer), _optimizer_state(trainer)
        moments = {key: whole(value).cpu() for key, value in state.items() if isinstance(value, Tensor)}
        numbers = {key: value for key, value in state.items() if key not in moments}
        groups = [] if is_built_in(trainer.spec.optimizer) else [_numbers_in(group) for group in trainer.groups]
        loss_scale = trainer.loss_scale.state() if trainer.loss_scale else None
        if trainer.ranks.leads:
            with staged(self.path(row["step"])) as draft:
                draft.mkdir()
                _write(weights, draft / "model.safetensors")
                _write(moments, draft / "optimizer.safetensors")
                rest = State(step=row["step"], row=row, numbers=numbers, groups=groups, loss_scale=loss_scale)
                rest.write(draft / "state.json")

    def save_final(self, trainer: Trainer) -> None:
        weights = _weights(trainer)
        if trainer.ranks.leads:
            with staged(self.folder.final_weights) as draft:
                _write(weights, draft)

    def history(self) -> list[Row]:
        """The metrics up to the newest checkpoint that is whole. Training resumes after the last of them."""
        rows = self.folder.metrics()
        for step in reversed(self.steps()):
            try:
                state = State.read(self.path(step) / "state.json")
                for name in ("model.safetensors", "optimizer.safetensors"):
                    with safe_open(self.path(step) / name, "pt"):
                        pass
            except (Damaged, SafetensorError, FileNotFoundError) as error:
                log.warning(f"Checkpoint {self.path(step)} is damaged ({error}); going back to the one before.")
                continue
            if len(rows) >= step - 1:
                return [*rows[: step - 1], state.row]
            log.warning(f"metrics.jsonl ends before checkpoint {self.path(step)}; going back to the one before.")
        return []

    def load(self, trainer: Trainer, step: int) -> None:
        weights = load_file(self.path(step) / "model.safetensors")
        parameters, saved = dict(trainer.model.named_parameters()), State.read(self.path(step) / "state.json")
        places = trainer.model.state_dict()
        trainer.model.load_state_dict({name: sharded_like(weights[name], place) for name, place in places.items()})
        by_parameter: dict[Tensor, dict[str, Any]] = {parameter: {} for parameter in parameters.values()}
        for key, number in saved.numbers.items():
            name, _, moment = key.partition("/")
            by_parameter[parameters[name]][moment] = number
        for key, tensor in load_file(self.path(step) / "optimizer.safetensors").items():
            name, _, moment = key.partition("/")
            by_parameter[parameters[name]][moment] = sharded_like(tensor.clone(), parameters[name])
        for optimizer in trainer.optimizers:
            held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {index: by_parameter[parameter] for index, parameter in enumerate(held)}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for group, numbers in zip(trainer.groups, saved.groups, strict=False):
            group |= numbers
        if trainer.loss_scale and saved.loss_scale:
            trainer.loss_scale.restore(*saved.loss_scale)

    def prune(self, keep: int | str, step: int, signs: list[int], *, finished: bool) -> None:
        """Keep the newest few up to `step`, and the last before each sign of divergence."""
        if isinstance(keep, str):
            return
        steps = [saved for saved in self.steps() if saved <= step]
        kept = steps[::-1][: keep if finished else max(keep, _KEPT_WHILE_TRAINING)]
        for sign in signs:
            kept += [saved for saved in steps if saved < sign][-1:]
        for saved in set(steps) - set(kept):
            remove(self.path(saved))


def _weights(trainer: Trainer) -> dict[str, Tensor]:
    return {name: whole(tensor).to("cpu", copy=True) for name, tensor in trainer.model.state_dict().items()}


def _numbers_in(group: dict[str, Any]) -> dict[str, int | float]:
    """What the optimizer counts there itself, and not its settings, which a fork may change."""
    settings = group["settings"]
    return {key: value for key, value in group.items() if type(value) in (int, float) and settings.get(key) != value}


def _optimizer_state(trainer: Trainer) -> dict[str, Any]:
    """By parameter name, so that any number of ranks can load it."""
    state = {
        f"{name}/{moment}": value
        for name, parameter in trainer.model.named_parameters()
        for optimizer in trainer.optimizers
        for moment, value in optimizer.state.get(parameter, {}).items()
    }
    if other := next((key for key, value in state.items() if not isinstance(value, Tensor | int | float)), None):
        raise UsageError(f"A checkpoint holds tensors and numbers, and the optimizer's {other} is neither.")
    return state


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        # safetensors reports the system's error only as text.
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]) if code else None, str(error), str(path)) from None
