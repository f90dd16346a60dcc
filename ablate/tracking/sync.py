"""Bringing wandb's server level with the run folders: first the offline logs, then any step that is still missing."""

import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ablate.errors import UsageError
from ablate.jobs.settings import Wandb
from ablate.records.listing import list_runs
from ablate.records.run import RunFolder, RunRecord
from ablate.records.sweep_folder import SweepFolder, sweeps_in
from ablate.report.stored import stored_report
from ablate.tracking.connection import Destination, destination, logged_in
from ablate.tracking.dashboard import publish, save_view
from ablate.tracking.levelling import Server, level
from ablate.tracking.offline import DELETED, OfflineLog, Uploader, offline_logs


@dataclass
class Synced:
    """Folders of runs and sweeps, by what became of them."""

    uploaded: list[str] = field(default_factory=list)
    already_uploaded: list[str] = field(default_factory=list)
    steps_added: dict[str, int] = field(default_factory=dict)  # from metrics.jsonl
    empty: list[str] = field(default_factory=list)
    still_running: list[str] = field(default_factory=list)
    disabled: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    output: str = ""


@dataclass
class _Run:
    folder: RunFolder
    record: RunRecord

    @property
    def was_disabled(self) -> bool:
        if self.record.wandb_mode is None:
            return not (self.folder.path / "wandb").exists()
        return self.record.wandb_mode == "disabled"

    @property
    def where(self) -> Destination:
        stored = self.folder.config()["wandb"]
        project = self.record.wandb_project or stored["project"]
        entity = self.record.wandb_entity or stored["entity"]
        return destination(Wandb(project=project, entity=entity))


def sync(path: Path, *, include_disabled: bool = False, include_deleted: bool = False) -> Synced:
    result, runs = Synced(), []
    for listed in {run.folder: run for run in list_runs(path)}.values():  # a sweep may list a run twice
        if listed.folder is None or listed.record is None:
            continue
        run = _Run(listed.folder, listed.record)
        if listed.status == "running":
            result.still_running.append(str(run.folder.path))
        elif run.was_disabled and not include_disabled:
            result.disabled.append(str(run.folder.path))
        else:
            runs.append(run)
    sweeps = [SweepFolder(path)] if SweepFolder(path).exists() else sweeps_in(path)
    summaries = {sweep.path: published for sweep in sweeps if (published := sweep.published())}
    if not runs and not summaries:
        return result
    if not logged_in():
        raise UsageError("ablate sync needs a wandb login: run `wandb login` or set WANDB_API_KEY.")

    places = {run.folder.path: (run.record.wandb_id, run.where.entity) for run in runs}
    for folder, published in summaries.items():
        places[folder] = published.summary_id, destination(Wandb(entity=published.entity)).entity
    if _upload_logs(places, result):
        _level_runs([run for run in runs if str(run.folder.path) not in result.failed], result, include_deleted)
    for sweep in sweeps if not result.failed else []:
        name, published = str(sweep.path), summaries.get(sweep.path)
        if (published is None and include_disabled) or (name in result.deleted and include_deleted):
            _publish_afresh(sweep, result)
        elif published and (name in result.uploaded or result.steps_added or not published.view_url):
            save_view(sweep)
    return result


def _upload_logs(places: dict[Path, tuple[str | None, str | None]], result: Synced) -> bool:
    """Whether the server answered. `places` gives each folder's wandb id and entity."""
    waiting: dict[Path, list[OfflineLog]] = {}
    for folder, (run_id, _) in places.items():
        logs = offline_logs(folder)
        if not all(log.has_a_record() for log in logs):
            result.empty.append(str(folder))
        logs = [log for log in logs if log.has_a_record() and log.run_id == run_id]
        if unsent := [log for log in logs if not log.is_synced()]:
            waiting[folder] = unsent
        elif logs:
            result.already_uploaded.append(str(folder))
    by_entity: dict[str | None, list[OfflineLog]] = defaultdict(list)
    for folder, logs in waiting.items():
        by_entity[places[folder][1]] += logs
    uploader = Uploader()
    for entity, logs in by_entity.items():
        uploader.upload(logs, entity)
    result.output = uploader.output
    for folder, logs in waiting.items():
        if all(log.is_synced() for log in logs):
            result.uploaded.append(str(folder))
        elif logs[0].run_id in uploader.deleted_ids:
            result.deleted.append(str(folder))
        else:
            result.failed.append(str(folder))
    return not uploader.has_stalled


def _level_runs(runs: list[_Run], result: Synced, include_deleted: bool) -> None:
    server = Server()
    for run in runs:
        name = str(run.folder.path)
        try:
            added = None if name in result.deleted else _level_run(run, server)
            if added is None and include_deleted:
                run.record.wandb_id = secrets.token_hex(8)  # wandb never takes a deleted run's id again
                run.folder.write_record(run.record)
                added = _level_run(run, server)
        except Exception as error:
            result.output += f"{name}: {error}\n"
            result.failed += [str(left.folder.path) for left in runs[runs.index(run) :]]
            return  # each of the rest would wait as long for the server
        _note(name, added, result)


def _level_run(run: _Run, server: Server) -> int | None:
    """How many steps were missing, or None if the run was deleted on the server."""
    record, where = run.record, run.where
    held = server.held(record, where)
    found_deleted = run.folder.path / "wandb" / f"deleted-{record.wandb_id}"  # finding that out takes a timeout
    if held is None and found_deleted.exists():
        return None
    try:
        added = level(run.folder, record, where, held)
    except Exception as error:
        if not DELETED.search(str(error)):
            raise
        found_deleted.touch()
        server.reconnect()
        return None
    if run.was_disabled:
        record.wandb_mode, (record.wandb_project, record.wandb_entity) = "online", where
        run.folder.write_record(record)
    return added


def _note(name: str, added: int | None, result: Synced) -> None:
    """File a run's folder under what has now become of it."""
    has_gone_up = bool(added) or name in result.uploaded
    for names in (result.uploaded, result.already_uploaded, result.deleted):
        if name in names:
            names.remove(name)
    if added is None:
        result.deleted.append(name)
    elif has_gone_up:
        result.uploaded.append(name)
    else:
        result.already_uploaded.append(name)
    if added:
        result.steps_added[name] = added


def _publish_afresh(sweep: SweepFolder, result: Synced) -> None:
    """A new summary run, beside the sweep's runs."""
    findings = stored_report(sweep)
    runs = [_Run(*found) for _, found in sweep.runs(sweep.record()) if found]
    if findings is None or not runs:
        return
    if published := sweep.published():
        with sweep.writing():
            sweep.write_published(published.model_copy(update={"summary_id": secrets.token_hex(8)}))
        result.deleted.remove(str(sweep.path))
    project, entity = runs[-1].where
    is_online = publish(sweep, findings, Wandb(mode="online", project=project, entity=entity))
    (result.uploaded if is_online else result.failed).append(str(sweep.path))
