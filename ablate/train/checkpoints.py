"""Checkpoints: safetensors and JSON, each written whole or not at all."""

import logging
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ablate.records.files import Damaged, Stored, remove, staged
from ablate.records.run import Row, RunFolder
from ablate.train.loop import Trainer
from ablate.train.ranks import sharded_like, whole

log = logging.getLogger(__name__)

FINAL_WEIGHTS = "final.safetensors"
_KEPT_WHILE_TRAINING = 3


class State(Stored):
    """state.json. Batches, dropout and the rate follow from the step."""

    step: int
    row: Row  # the step's metrics, in case their line in metrics.jsonl is torn


class Checkpoints:
    """Every rank calls these methods, and the leader alone writes."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.root = folder, folder.checkpoints

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, trainer: Trainer, row: Row) -> None:
        weights, moments = _weights(trainer), _moments(trainer)
        if trainer.ranks.leads:
            with staged(self.path(row["step"])) as draft:
                draft.mkdir()
                _write(weights, draft / "model.safetensors")
                _write(moments, draft / "optimizer.safetensors")
                State(step=row["step"], row=row).write(draft / "state.json")

    def save_final(self, trainer: Trainer) -> None:
        weights = _weights(trainer)
        if trainer.ranks.leads:
            with staged(self.root / FINAL_WEIGHTS) as draft:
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
        parameters = dict(trainer.model.named_parameters())
        trainer.model.load_state_dict({name: sharded_like(weights[name], p) for name, p in parameters.items()})
        by_parameter: dict[Tensor, dict[str, Tensor]] = {parameter: {} for parameter in parameters.values()}
        for key, tensor in load_file(self.path(step) / "optimizer.safetensors").items():
            name, _, moment = key.partition("/")
            by_parameter[parameters[name]][moment] = sharded_like(tensor.clone(), parameters[name])
        for optimizer in trainer.optimizers:
            held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {index: by_parameter[parameter] for index, parameter in enumerate(held)}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def prune(self, keep: int | str, step: int, first_sign: int | None, *, finished: bool) -> None:
        """Keep the newest few up to `step`, and the last before the first sign of divergence."""
        if isinstance(keep, str):
            return
        steps = [saved for saved in self.steps() if saved <= step]
        kept = steps[::-1][: keep if finished else max(keep, _KEPT_WHILE_TRAINING)]
        if first_sign is not None:
            kept += [saved for saved in steps if saved < first_sign][-1:]
        for saved in set(steps) - set(kept):
            remove(self.path(saved))


def _weights(trainer: Trainer) -> dict[str, Tensor]:
    return {name: whole(parameter).cpu() for name, parameter in trainer.model.named_parameters()}


def _moments(trainer: Trainer) -> dict[str, Tensor]:
    """By parameter name and unsharded, so that any number of ranks can load them."""
    return {
        f"{name}/{moment}": whole(torch.as_tensor(value)).cpu()
        for name, parameter in trainer.model.named_parameters()
        for optimizer in trainer.optimizers
        for moment, value in optimizer.state.get(parameter, {}).items()
    }


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        # safetensors reports the system's error only as text.
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]) if code else None, str(error), str(path)) from None
