"""What a sweep would train and what that would take, as `--dry-run` shows it."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ablate.analysis.wording import listed, size
from ablate.model.cost import cost
from ablate.records.sweep_folder import Arm
from ablate.spec import flatten, show
from ablate.study.forecast import Forecast, of_multirun, of_study
from ablate.study.multirun import Multirun
from ablate.study.plan import PlannedArm, Study
from ablate.tables import table
from ablate.terminal import console, count, counted, duration, print_json


def show_arms(study: Study) -> None:
    console.print(arms_table(describe_arms(study)), *dict.fromkeys(study.notices), sep="\n")


def preview_study(study: Study, devices: int | None, *, as_json: bool) -> None:
    forecast = of_study(study, devices)
    if as_json:
        print_json(forecast | {"arms": describe_arms(study)})
    else:
        show_arms(study)
        console.print(f"\n{_procedure(study)}\n{forecast_text(forecast)}")


def preview_multirun(multirun: Multirun, devices: int | None, *, as_json: bool) -> None:
    forecast = of_multirun(multirun, devices)
    arms = multirun.record.arms
    if as_json:
        print_json(forecast | {"arms": [arm.model_dump() | {"label": arm.label} for arm in arms]})
        return
    costs = {run.arm.name: cost(run.job.architecture) for run in multirun.wanted}
    columns = {
        "arm": [arm.label for arm in arms],
        "parameters": [f"{costs[arm.name].params:,}" for arm in arms],
        "FLOPs/token": [count(costs[arm.name].flops_per_token) for arm in arms],
        "seeds": [str(len(arm.seeds)) for arm in arms],
    }
    console.print(table(columns, numeric=[False, True, True, True]), "", forecast_text(forecast), sep="\n")


def _procedure(study: Study) -> str:
    file = study.file
    arms = [planned.arm for planned in study.arms]
    grids = " or ".join(
        dict.fromkeys(", ".join(f"{lr:g}" for lr in arm.grid) for arm in arms if arm.grid and not _follows(arm))
    )
    if file.stress:
        return f"Each arm is trained at each of {grids} on {file.seeds} seeds."
    if study.tune_budget:
        keys = dict.fromkeys(key.key for arm in arms if arm.search for key in arm.search.keys)
        sentences = [f"Each arm gets {study.tune_budget} runs to tune {listed(list(keys))}."]
    elif any(map(_follows, arms)):
        sentences = [f"Tuning starts at {grids}, and the other arms start from the baseline's best learning rate."]
    else:
        sentences = [f"Each arm is tuned over {grids}." if file.tune else "No arm is tuned."]
    if file.tune and file.tune.transfers:
        sentences.append("The smallest rung's learning rates are checked on the next, and carried up where they hold.")
    if file.worth:
        sentences.append("The baseline also trains for half its steps and for twice them.")
    if file.predict:
        sentences.append(f"{listed(list(file.predict))} is predicted before it trains.")
    if file.screen:
        sentences.append(f"Screening keeps the best {file.screen}.")
    if file.seeds == "auto":
        sentences.append(f"Seeds are added until each arm has a verdict, up to {file.seed_count}.")
    else:
        sentences.append(f"Each is confirmed on {counted(file.seeds, 'seed')}.")
    return " ".join(sentences)


def _follows(arm: Arm) -> bool:
    return bool(arm.search and arm.search.follows_baseline)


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
    idle = [arm["params"] - arm["params_active"] for arm in arms]
    columns = {
        "arm": [arm["label"] for arm in arms],
        "non-embedding": [f"{arm['params_non_embedding']:,}" for arm in arms],
        "active": [
            f"{arm['params_non_embedding'] - idle_count:,}" if any(idle) else ""
            for arm, idle_count in zip(arms, idle, strict=True)
        ],
        "FLOPs/token": [count(arm["flops_per_token"]) for arm in arms],
        "remainder": [
            "" if arm["baseline"] or arm["remainder"] is None else f"{arm['remainder']:+.2%}" for arm in arms
        ],
        "paired": ["" if arm["paired_share"] is None else f"{arm['paired_share']:.0%}" for arm in arms],
        "difference": [" ".join(arm["difference"]) or "(the baseline)" for arm in arms],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return table(columns, numeric=[0 < index < len(columns) - 1 for index in range(len(columns))])


def _difference(planned: PlannedArm, baseline: PlannedArm) -> list[str]:
    """The keys in which an arm differs. Keys that only its own options have are left out where they are neutral."""
    ours, theirs = (dict(flatten(arm.job.spec.dump())) for arm in (planned, baseline))
    not_neutral = dict(flatten(planned.job.spec.dump(neutral=False)))
    changed = {key: value for key, value in ours.items() if key not in theirs or theirs[key] != value}
    telling = {key: value for key, value in changed.items() if key in theirs or not_neutral.get(key) is not None}
    return [f"{key.removesuffix('.kind')}={show(value)}" for key, value in telling.items()]


def forecast_text(forecast: Forecast) -> str:
    runs = f"{forecast['runs']} runs, of which {forecast['done']} are done"
    time = f"The rest take about {duration(forecast['seconds'])}"
    if forecast["most_extra_runs"]:
        runs = f"About {runs}; {forecast['most_runs']} at most"
        time += f", and about {duration(forecast['most_seconds'])} at most"
    lines = [f"{runs}."]
    if forecast["stale"]:
        then = "They are reused" if forecast["reuses_stale"] else "They will be trained anew, unless stale=reuse"
        lines.append(f"Stored runs that are stale: {forecast['stale']}. {then}.")
        lines += [f"  {counted(number, 'run')}: {reason}" for reason, number in forecast["stale_reasons"].items()]
    for reason, number in forecast["repeat_reasons"].items():
        lines.append(f"{counted(number, 'stored run')} will be trained again, since each {reason}.")
    if forecast["seconds"]:
        lines.append(f"{time} ({forecast['seconds_basis']}), and {count(forecast['disk_bytes'])}B of disk.")
    if effect := forecast["smallest_effect"]:
        lines.append(
            f"The smallest effect that {forecast['seeds']} seeds find four times in five is {size(effect)} "
            f"{forecast['unit']}, at a paired SD of {size(forecast['paired_sd'])} ({forecast['paired_sd_basis']})."
        )
    return "\n".join(lines)
