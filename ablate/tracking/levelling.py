"""Sending the server the steps of a run's metrics.jsonl that it lacks."""

from typing import TYPE_CHECKING, NamedTuple

from ablate.records.run import RunFolder, RunRecord
from ablate.tracking.connection import Destination, open_run, seconds_to_start
from ablate.tracking.mirror import Mirror, run_fields

if TYPE_CHECKING:
    import wandb

_SPARE_SAMPLES = 1000


class Held(NamedTuple):
    """What the server has of a run."""

    steps: list[int]  # of the rows that it lists, repeats included
    row_count: int


class Server:
    def __init__(self) -> None:
        self._api: wandb.Api | None = None

    def _connected(self) -> "wandb.Api":
        import wandb

        if self._api is None:
            wandb.setup(wandb.Settings(silent=True))
            self._api = wandb.Api(timeout=int(max(1, seconds_to_start())))
        return self._api

    def reconnect(self) -> None:
        """A run that fails to open takes wandb's helper process with it."""
        self._api = None

    def held(self, record: RunRecord, where: Destination) -> Held | None:
        """What the server holds of a run, or None if the server shows no such run."""
        from wandb.apis.public.runs import RunNotFoundError
        from wandb.errors import CommError

        api = self._connected()
        try:
            run = api.run(f"{where.entity or api.default_entity}/{where.project}/{record.wandb_id}")
        except CommError as error:
            if isinstance(error.exc, RunNotFoundError):
                return None
            raise
        rows = run.history(keys=["step"], samples=4 * record.steps + _SPARE_SAMPLES, pandas=False)
        return Held([row["step"] for row in rows], run.historyLineCount)


def level(folder: RunFolder, record: RunRecord, where: Destination, held: Held | None) -> int:
    """Send the steps that are missing, and return how many they were."""
    listed = set(held.steps if held else ())
    missing = [row for row in folder.metrics(quiet=True) if row["step"] not in listed]
    curves = folder.evaluations().curves
    curve_rows = sum(len(curve.x) for curve in curves.values())
    # The server's list lags behind its count, and of a very long run it is only a sample.
    if not missing or (held and held.row_count - len(held.steps) - curve_rows >= len(missing)):
        return 0
    run = open_run("online", where, folder.path, **run_fields(folder.config(), record))
    accepted = run.step
    if held is None and accepted >= len(missing):  # it has only just gone up
        missing = []
    mirror = Mirror(run)
    for row in missing:
        mirror.log(row)
    if accepted == 0:
        for name, curve in curves.items():
            mirror.log_curve(name, curve)
    mirror.finish(record)
    if mirror.has_failed:
        raise ConnectionError("wandb stopped before all steps had gone up.")
    return len(missing)
