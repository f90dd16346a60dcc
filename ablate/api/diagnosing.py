"""A run that went wrong: what moved first, and forks that try to mend it. A diagnosis seldom needs torch."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from rich.text import Text

from ablate.api.configuration import Configuration
from ablate.diagnose.diagnosis import ExaminedRun, line, meaning, trials
from ablate.errors import UsageError
from ablate.report.tables.runs import summary
from ablate.store.files import write_text
from ablate.store.inventory import list_runs
from ablate.store.plots import save_plot
from ablate.store.run import Row, RunFolder
from ablate.terminal import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnosed:
    values: dict[str, Any]
    # The events in words:
    first: str | None
    others: list[str]
    departures: list[str]
    spike_step: int | None


def diagnose(run: str, against: str | None) -> Diagnosed:
    """It leaves heat maps in the run's folder, and the text of the batch at a spike."""
    from ablate.report.plots.runs import heat_maps

    folder = RunFolder.open(run)
    examined = ExaminedRun(folder)
    _check_has_steps(run, examined.rows)
    healthy_rows = None
    if against:
        healthy_rows = RunFolder.open(against).metrics()
        _check_has_steps(against, healthy_rows)
    if "probe/log_z" not in examined.rows[0]:
        log.warning("It ran with train.probe_every=null, so only its loss and gradient norm can be looked at.")

    diagnosis = examined.diagnosis(healthy_rows)
    first = diagnosis.first
    png = heat_maps(examined.rows, healthy_rows, first.step if first else None)
    plot = save_plot(folder.path / "diagnosis.png", png)
    spike_step = diagnosis.spike.step if diagnosis.spike else None
    batch = [] if spike_step is None else examined.batch_text(spike_step)
    if batch:
        rows = [f"--- row {number}\n{printable(row)}\n" for number, row in enumerate(batch)]
        write_text(plot.with_name("batch.txt"), "".join(rows))

    values = {
        "finding": diagnosis.finding,
        "signal": first.signal if first else None,
        "step": first.step if first else None,
        "layer": first.layer if first else None,
        "healthy_step": folder.last_checkpoint_before(diagnosis.unhealthy_from),
        "meaning": meaning(diagnosis, folder.config()),
        "try": trials(diagnosis, folder),
        **asdict(diagnosis),
        "batch": batch,
        "plot": str(plot),
    }
    return Diagnosed(
        values,
        first=line(first) if first else None,
        others=[line(event) for event in diagnosis.events if event is not first],
        departures=[line(event) for event in diagnosis.departures],
        spike_step=spike_step,
    )


def _check_has_steps(run: str, rows: list[Row]) -> None:
    if not rows:
        raise UsageError(f"{run} has no steps yet.")


def fork(run: str, configuration: Configuration, step: int | None) -> dict[str, Any]:
    """Train on from a checkpoint, by default the last healthy one. Returns the fork's record, with its path."""
    parent = ExaminedRun(RunFolder.open(run))

    from ablate.config.forking import forked
    from ablate.execute.run import run as train

    planner, overrides = configuration.planner()
    if step is None:
        step = parent.healthy_step()
    folder, record = train(forked(planner, parent.folder, step, overrides))
    return record.model_dump() | {"path": str(folder.path)}


@dataclass(frozen=True)
class Forks:
    values: dict[str, Any]
    table: Text  # of the parent and the forks
    health: dict[str, str]  # by each fork's label
    failed: int


def fork_several(run: str, configuration: Configuration, step: int | None) -> Forks:
    """A fork for each combination of the overrides' values, or else for each fix that the diagnosis suggests."""
    parent = ExaminedRun(RunFolder.open(run))

    from ablate.study.fixes import plot_forks, try_fixes

    with configuration.application(multirun=True) as application:
        forks = try_fixes(application, parent, step)
    plot = plot_forks(parent, forks)
    (listed_parent,) = list_runs(parent.folder.path)
    return Forks(
        values={"parent": str(parent.folder.path), "forks": [tried.as_json() for tried in forks], "plot": str(plot)},
        table=summary([replace(listed_parent, label="the parent"), *(tried.run for tried in forks)]),
        health={tried.run.label: tried.health for tried in forks},
        failed=sum(tried.diagnosis is None for tried in forks),
    )
