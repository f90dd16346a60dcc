"""A config as wandb gets it: flat columns to group and filter by, which it cannot do with dotted keys or lists."""

from collections.abc import Mapping
from typing import Any

from ablate.records.configs import BOOKKEEPING
from ablate.records.run import RunRecord
from ablate.records.sweep_folder import SweepFolder, labelled
from ablate.spec import flatten, key_of, show, within

_COSTS = ("params", "params_non_embedding", "flops_per_token", "kv_bytes_per_token")


def run_config(config: Mapping[str, Any], record: RunRecord) -> dict[str, Any]:
    varied = [override for override in record.overrides if not within(key_of(override), (*BOOKKEEPING, "seed"))]
    return {
        **_columns(config),
        **_costs(record),
        "arm": config["wandb"]["arm"],
        "variant": " ".join(sorted(varied)),
        "hash": record.hash,
        "parent": record.parent and record.parent.folder,
        "resolved": config,
    }


def sweep_config(folder: SweepFolder) -> dict[str, Any]:
    """The columns on which all of a sweep's runs agree, its design, and each arm's costs."""
    sweep = folder.record()
    shared: dict[str, Any] | None = None
    costs = {}
    for entry, found in folder.runs(sweep):
        if found is None:
            continue
        run_folder, record = found
        of_run = _columns(run_folder.config()) | _costs(record)
        shared = of_run if shared is None else {key: value for key, value in shared.items() if of_run.get(key) == value}
        costs[labelled(entry.arm, entry.rung)] = _costs(record)
    design = sweep.model_dump(mode="json", exclude={"runs", "format"})
    return {**(shared or {}), "sweep": design, "costs": costs}


def _costs(record: RunRecord) -> dict[str, float]:
    return {name: getattr(record, name) for name in _COSTS} | {"params_active": record.params - record.params_idle}


def _columns(config: Mapping[str, Any]) -> dict[str, Any]:
    columns = {}
    for key, value in flatten(config):
        if not within(key, BOOKKEEPING):
            column = key.removesuffix(".kind").replace(".", "_")
            columns[column] = show(value) if isinstance(value, list) else value
    tricks = {name: trick is not None for name, trick in config["stability"].items()}
    columns |= {f"stability_{name}": is_on for name, is_on in tricks.items()}
    columns["stability"] = "+".join(name for name, is_on in tricks.items() if is_on) or "none"
    return columns
