"""Checkpoints: safetensors and JSON, each written whole or not at all."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ablate.records.files import Damaged, Stored, remove, staged
from ablate.records.run import Row, RunFolder
from ablate.training.loop import Trainer
from ablate.training.optimizer_state import OptimizerState
from ablate.training.ranks import sharded_like, whole

log = logging.getLogger(__name__)

_KEPT_WHILE_TRAINING = 3


class State(Stored):
    """state.json. Batches, dropout and the rate follow from the step."""

    step: int
    row: Row  # the step's metrics, in case their line in metrics.jsonl is torn
    # The optimizers' state, but for its tensors. `OptimizerState` says what each holds.
    numbers: dict[str, int | float] = Field(default_factory=dict)
    nested: dict[str, Any] = Field(default_factory=dict)
    groups: list[dict[str, int | float]] = Field(default_factory=list)
    loss_scale: tuple[float, float] | None = None  # in fp16: the factor, and the steps since it changed


class Checkpoints:
    """Every rank calls these methods, and the leader alone writes."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.path, self.steps = folder.checkpoint, folder.checkpoint_steps

    def save(self, trainer: Trainer, row: Row) -> None:
        weights = _weights(trainer)
        state = OptimizerState.of(trainer.model, trainer.optimizers)
        loss_scale = trainer.loss_scale.state() if trainer.loss_scale else None
        if trainer.ranks.leads:
            with staged(self.path(row["step"])) as draft:
                draft.mkdir()
                _write(weights, draft / "model.safetensors")
                _write(state.tensors, draft / "optimizer.safetensors")
                State(
                    step=row["step"],
                    row=row,
                    numbers=state.numbers,
                    nested=state.nested,
                    groups=state.groups,
                    loss_scale=loss_scale,
                ).write(draft / "state.json")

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
        saved = State.read(self.path(step) / "state.json")
        places = trainer.model.state_dict()
        trainer.model.load_state_dict({name: sharded_like(weights[name], place) for name, place in places.items()})
        tensors = load_file(self.path(step) / "optimizer.safetensors")
        OptimizerState(tensors, saved.numbers, saved.nested, saved.groups).load_into(trainer.model, trainer.optimizers)
        if trainer.loss_scale and saved.loss_scale:
            trainer.loss_scale.restore(*saved.loss_scale)

    def prune(
        self, keep: int | str, step: int, signs: list[int], wanted: Sequence[int] = (), *, finished: bool
    ) -> None:
        """Keep the newest few up to `step`, the last before each sign of divergence, and those that are wanted."""
        if isinstance(keep, str):
            return
        steps = [saved for saved in self.steps() if saved <= step]
        kept = steps[::-1][: keep if finished else max(keep, _KEPT_WHILE_TRAINING)]
        for sign in signs:
            kept += [saved for saved in steps if saved < sign][-1:]
        for saved in set(steps) - {*kept, *wanted}:
            remove(self.path(saved))


def _weights(trainer: Trainer) -> dict[str, Tensor]:
    return {name: whole(tensor).to("cpu", copy=True) for name, tensor in trainer.model.state_dict().items()}


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        # safetensors reports the system's error only as text.
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]) if code else None, str(error), str(path)) from None
