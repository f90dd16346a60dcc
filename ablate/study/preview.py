"""What a study would train, and roughly what that would take."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from rich.text import Text

from ablate.execute.standing import Standing, look_up
from ablate.jobs.job import Job
from ablate.model.cost import cost
from ablate.records.run import RunRecord
from ablate.records.store import Store
from ablate.spec import flatten, show
from ablate.study.home import find_home
from ablate.study.plan import PlannedArm, Study
from ablate.study.protocol import Trial, next_round
from ablate.terminal import console, count, counted, duration, print_json, table
from ablate.training.ranks import Ranks
from ablate.training.runtime import choose_device, choose_runtime, matrix_rate

_UTILISATION = {"cpu": 0.5, "cuda": 0.3}  # of the matrix rate, until a run has been timed
_SECONDS_PER_RUN = 1.5
_LOG_BYTES_PER_STEP = 800  # metrics.jsonl and wandb's own log


def preview(study: Study, *, with_estimate: bool, as_json: bool) -> None:
    arms = describe_arms(study)
    plan = estimate(study) if with_estimate else {}
    if as_json:
        print_json(plan | {"arms": arms})
        return
    console.print(arms_table(arms))
    if with_estimate:
        grids = dict.fromkeys(", ".join(f"{lr:g}" for lr in arm["grid"]) for arm in arms)
        tuned = f"tuned over {' or '.join(grids)}" if study.file.tune != "none" else "not tuned"
        how = f"trained at each of {' or '.join(grids)}" if study.file.stress else f"{tuned}, and confirmed"
        console.print(f"\nEach arm is {how} on {study.file.seeds} seeds.\n{estimate_text(plan)}")


def describe_arms(study: Study) -> list[dict[str, Any]]:
    baselines = {planned.arm.rung: planned for planned in study.arms if planned.arm.baseline}
    return [
        {
            **planned.arm.model_dump(),
            "label": planned.arm.label,
            "difference": _difference(planned, baselines[planned.arm.rung]),
            **vars(cost(planned.job.architecture)),
        }
        for planned in study.arms
    ]


def arms_table(arms: Sequence[dict[str, Any]]) -> Text:
    columns = {
        "arm": [arm["label"] for arm in arms],
        "parameters": [f"{arm['params']:,}" for arm in arms],
        "non-embedding": [f"{arm['params_non_embedding']:,}" for arm in arms],
        "FLOPs/token": [count(arm["flops_per_token"]) for arm in arms],
        "remainder": [
            "" if arm["baseline"] or arm["remainder"] is None else f"{arm['remainder']:+.2%}" for arm in arms
        ],
        "difference from the baseline": [" ".join(arm["difference"]) or "(the baseline)" for arm in arms],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return table(columns, numeric=[0 < index < len(columns) - 1 for index in range(len(columns))])


def _difference(planned: PlannedArm, baseline: PlannedArm) -> list[str]:
    ours, theirs = (dict(flatten(arm.job.spec.dump())) for arm in (planned, baseline))
    changed = {key: value for key, value in ours.items() if key not in theirs or theirs[key] != value}
    return [f"{key.removesuffix('.kind')}={show(value)}" for key, value in changed.items()]


def estimate(study: Study) -> dict[str, Any]:
    """Follow the protocol as far as stored results allow. Nothing is written."""
    record, store = study.record(""), Store(study.base.root)
    folder, name = find_home(study.base.root, record, study.is_same_question)
    results: dict[Trial, RunRecord | None] = {}
    planned_runs: dict[str, tuple[Job, Standing]] = {}
    while current := next_round(record, results):
        for trial in current.trials:
            job = study.wanted(trial).within(folder, name).job
            planned_runs[job.hash] = job, (standing := look_up(job, store))
            results[trial] = standing.found[1] if standing.found else None
    todo = [job for job, standing in planned_runs.values() if not standing.is_done]
    done = len(planned_runs) - len(todo)
    # An arm whose rate is not known yet still has all its seeds to run, unless it diverged at every rate.
    confirming = {(trial.rung, trial.arm) for trial in results if trial.stage != "tune"}
    for planned in study.arms:
        if todo and (planned.arm.rung, planned.arm.name) not in confirming:
            todo += [planned.job] * study.file.seeds
    # Where the tuning is stale the protocol stops there, so the stored sweep says what came after it.
    standings = {run_hash: standing for run_hash, (_, standing) in planned_runs.items()}
    for entry in folder.record().runs if folder.exists() else []:
        standings.setdefault(entry.hash, look_up(study.job_of(entry), store))
    stale = [standing for standing in standings.values() if standing.stale]
    extends = study.file.tune != "none" and not study.file.stress
    rate, basis = _flops_per_second(study.arms[0].job, store)
    costs = [(job.spec.train, cost(job.architecture)) for job in todo]
    return {
        "name": name,
        "runs": done + len(todo),
        "done": done,
        "stale": len(stale),
        "stale_reasons": Counter(reason for standing in stale for reason in standing.stale),
        "reuses_stale": study.base.stale == "reuse",
        "repeat_reasons": Counter(reason for standing in standings.values() for reason in standing.lacks),
        "most_extra_runs": len(study.arms) * study.file.tune_extensions if todo and extends else 0,
        "seconds": sum(own.flops_per_token * train.tokens / rate + _SECONDS_PER_RUN for train, own in costs),
        "seconds_basis": basis,
        "disk_bytes": sum(4 * own.params + train.steps * _LOG_BYTES_PER_STEP for train, own in costs),
    }


def estimate_text(plan: dict[str, Any]) -> str:
    runs = f"{plan['runs']} runs, of which {plan['done']} are done"
    if plan["most_extra_runs"]:
        runs += f", and up to {plan['most_extra_runs']} more if grids are extended"
    lines = [f"{runs}."]
    if plan["stale"]:
        then = "They are reused" if plan["reuses_stale"] else "They will be trained anew, unless stale=reuse"
        lines.append(f"Stored runs that are stale: {plan['stale']}. {then}.")
        lines += [f"  {counted(runs, 'run')}: {reason}" for reason, runs in plan["stale_reasons"].items()]
    for reason, number in plan["repeat_reasons"].items():
        lines.append(f"{counted(number, 'stored run')} will be trained again, since each {reason}.")
    lines.append(
        f"The rest take roughly {duration(plan['seconds'])} ({plan['seconds_basis']}) "
        f"and {count(plan['disk_bytes'])}B of disk."
    )
    return "\n".join(lines)


def _flops_per_second(job: Job, store: Store) -> tuple[float, str]:
    """Of this whole machine."""
    runtime = choose_runtime(job, choose_device(job.spec.train.device, Ranks()), Ranks())
    cuda, flops = runtime.device.type == "cuda", cost(job.architecture).flops_per_token
    where = f"{torch.cuda.device_count()} GPUs" if cuda else f"{runtime.threads} CPU cores"
    timed = [
        record.flops_per_token * record.tokens / record.seconds
        * (torch.cuda.device_count() / record.ranks if cuda else runtime.threads / record.threads)
        for record in store.readable_records()
        if record.status == "finished"
        and record.device_name == runtime.device_name
        and 0.5 < record.flops_per_token / flops < 2
    ]  # fmt: skip
    if timed:
        return statistics.median(timed), f"on {where}, from {len(timed)} runs of about this size"
    rate = matrix_rate(runtime, job.spec.model.d_model) * (torch.cuda.device_count() if cuda else 1)
    basis = f"on {where}, from the speed of a matrix product; small or compiled models can take twice that"
    return rate * _UTILISATION[runtime.device.type], basis
