"""What a sweep would train and what that would take, as `--dry-run` shows it."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from ablate.data.hub import Hub, download_size
from ablate.jobs.job import Job
from ablate.jobs.run_spec import RunSpec
from ablate.method.plan import Arm
from ablate.model.cost import cost
from ablate.report.terminal import left_out_lines
from ablate.report.text.words import listed, size
from ablate.spec import flatten, show
from ablate.study.forecast import Forecast, of_multirun, of_study
from ablate.study.multirun import Multirun
from ablate.study.plan import Study
from ablate.tables import table
from ablate.terminal import console, count, counted, duration, in_epochs


def announce(planned: Study | Multirun) -> None:
    """What is said before anything is trained. A multirun may have thousands of arms, so it gets no table."""
    if isinstance(planned, Study):
        console.print(arms_table(_arms_of(planned)))
    for line in _notices(planned):
        console.print(line)


def preview(planned: Study | Multirun, devices: int | None) -> tuple[dict[str, Any], list[str | Text]]:
    """The plan as values, and as lines to show."""
    arms = _arms_of(planned)
    if isinstance(planned, Study):
        forecast = of_study(planned, devices)
        procedure = _procedure(planned)
    else:
        forecast = of_multirun(planned, devices) | {"deciding_command": planned.deciding_command}
        first = planned.arms[0]
        rates = f" at {counted(len(first.grid), 'learning rate')}" if first.grid else ""
        procedure = f"Each arm is trained{rates} on {counted(len(first.tuning_seeds) + len(first.seeds), 'seed')}."
    values = forecast | {
        "epochs": max(job.epochs for job in _jobs_of(planned)),
        "download_bytes": _bytes_to_download(_jobs_of(planned)),
        "arms": arms,
        "left_out": [cell.model_dump() for cell in planned.left_out],
    }
    return values, [arms_table(arms), *_notices(planned), "", procedure, forecast_text(forecast)]


def _notices(planned: Study | Multirun) -> list[str | Text]:
    return [*left_out_lines(planned.left_out), *_about_the_text(_jobs_of(planned)), *dict.fromkeys(planned.notices)]


def _jobs_of(planned: Study | Multirun) -> list[Job]:
    """One for each arm, and for each further budget of a baseline."""
    if isinstance(planned, Study):
        return [of_arm.job for of_arm in planned.by_cell.values()]
    return [cell.job for cell in planned.grid.cells]


def _bytes_to_download(jobs: Sequence[Job]) -> int:
    """Each budget of a dataset is a download of its own."""
    sources = [job.spec.data for job in jobs if job.corpus.is_stand_in]
    downloads = {(data.name, data.subset, data.budget) for data in sources if isinstance(data, Hub)}
    return round(sum(budget for _, _, budget in downloads))


def _about_the_text(jobs: Sequence[Job]) -> Iterator[str]:
    by_source: dict[str, list[Job]] = {}
    for job in jobs:
        by_source.setdefault(job.corpus.label, []).append(job)
    for source, readers in by_source.items():
        least, most = (in_epochs(pick(job.epochs for job in readers)) for pick in (min, max))
        if text_bytes := _bytes_to_download(readers):
            yield f"{source} is not here yet. Training first downloads {download_size(text_bytes)}."
            yield f"A run takes at most about {most} of it, unless the dataset runs out."
            yield "Stored runs are known by their text, so none on it is counted until it is here."
        elif readers[0].corpus.task:
            yield f"{source} draws each batch afresh, so it has no epochs."
        elif least == most:
            yield f"Each run takes {most} of {source}."
        else:
            yield f"The runs take from {least.partition(' ')[0]} to {most} of {source}."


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
        goal = f"an interval within ±{file.half_width:g}" if file.half_width else "a verdict"
        unless = "is unlikely to win" if file.seek == "gains" else "is unlikely to get one"
        goal += f" or {unless}" if file.futility and not file.half_width else ""
        sentences.append(f"Seeds are added until each arm has {goal}, up to {file.seed_count}.")
    else:
        sentences.append(f"Each is confirmed on {counted(file.seeds, 'seed')}.")
    return " ".join(sentences)


def _follows(arm: Arm) -> bool:
    return bool(arm.search and arm.search.follows_baseline)


def _arms_of(planned: Study | Multirun) -> list[dict[str, Any]]:
    if isinstance(planned, Study):
        arms = [(of_arm.arm, of_arm.job) for of_arm in planned.arms]
    else:
        arms = [(arm, cell.job) for arm, cell in zip(planned.arms, planned.grid.cells, strict=True)]
    baselines = {arm.rung: _settings(job.spec) for arm, job in arms if arm.baseline}
    return [
        {
            **arm.model_dump(),
            "label": arm.label,
            "difference": _difference(job.spec, baselines[arm.rung]),
            "epochs": job.epochs,
            **vars(cost(job.architecture)),
        }
        for arm, job in arms
    ]


def arms_table(arms: Sequence[dict[str, Any]]) -> Text:
    idle = [arm["params"] - arm["params_active"] for arm in arms]
    tables = {(arm["rung"], arm["params"] - arm["params_non_embedding"]) for arm in arms}
    has_other_tables = len(tables) > len({arm["rung"] for arm in arms})
    columns = {
        "arm": [arm["label"] for arm in arms],
        "non-embedding": [f"{arm['params_non_embedding']:,}" for arm in arms],
        "active": [
            f"{arm['params_non_embedding'] - idle_count:,}" if any(idle) else ""
            for arm, idle_count in zip(arms, idle, strict=True)
        ],
        "with tables": [f"{arm['params']:,}" if has_other_tables else "" for arm in arms],
        "FLOPs/token": [count(arm["flops_per_token"]) for arm in arms],
        "remainder": [
            "" if arm["baseline"] or arm["remainder"] is None else f"{arm['remainder']:+.2%}" for arm in arms
        ],
        "paired": ["" if arm["paired_share"] is None else f"{arm['paired_share']:.0%}" for arm in arms],
        "difference": ["(the baseline)" if arm["baseline"] else " ".join(arm["difference"]) for arm in arms],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return table(columns, numeric=[0 < index < len(columns) - 1 for index in range(len(columns))])


def _settings(spec: RunSpec, *, neutral: bool = True) -> dict[str, Any]:
    """By dotted key. The stability tricks that are on are one list, as in an override."""
    tricks = [name for name, trick in spec.stability if trick is not None]
    values = dict(flatten(spec.dump(neutral=neutral)))
    for name, trick in spec.stability:
        if trick is None:
            values.pop(f"stability.{name}", None)
    return {"stability": tricks[0] if len(tricks) == 1 else tricks or "none"} | values


def _difference(spec: RunSpec, baseline: dict[str, Any]) -> list[str]:
    """The keys in which an arm differs. Keys that only its own options have are left out where they are neutral."""
    changed = {key: value for key, value in _settings(spec).items() if key not in baseline or baseline[key] != value}
    if not changed.keys() <= baseline.keys():
        not_neutral = _settings(spec, neutral=False)
        changed = {key: value for key, value in changed.items() if key in baseline or not_neutral.get(key) is not None}
    return [f"{key.removesuffix('.kind')}={show(value)}" for key, value in changed.items()]


def forecast_text(forecast: Forecast) -> str:
    runs = f"{forecast['runs']} runs, of which {forecast['done']} are done"
    time = f"The rest take about {duration(forecast['seconds'])}"
    if forecast["most_runs"] > forecast["runs"]:
        runs = f"About {runs}; {forecast['most_runs']} at most"
        time += f", and about {duration(forecast['most_seconds'])} at most"
    lines = [f"{runs}."]
    if forecast["stale"]:
        then = "They are reused" if forecast["reuses_stale"] else "They will be trained anew, unless stale=reuse"
        lines.append(f"Stored runs that are stale: {forecast['stale']}. {then}.")
        lines += [f"  {counted(number, 'run')}: {reason}" for reason, number in forecast["stale_reasons"].items()]
    for reason, number in forecast["repeat_reasons"].items():
        lines.append(f"{counted(number, 'stored run')} will be trained again, since each {reason}.")
    if forecast["to_score"]:
        lines.append(f"{counted(forecast['to_score'], 'stored run')} will be scored, and not trained again.")
    if forecast["seconds"]:
        lines.append(f"{time} ({forecast['seconds_basis']}), and {count(forecast['disk_bytes'])}B of disk.")
    if effect := forecast["smallest_effect"]:
        lines.append(
            f"The smallest effect that {forecast['seeds']} seeds find four times in five is {size(effect)} "
            f"{forecast['unit']}, at a paired SD of {size(forecast['paired_sd'])} ({forecast['paired_sd_basis']})."
        )
    return "\n".join(lines)
