"""Running a study: tune each arm's rate on one seed, then confirm at that rate on fresh ones."""

import logging
from collections.abc import Callable

from hydra.plugins.launcher import Launcher

from ablate.analysis.arms import ArmRuns, gather
from ablate.records.sweep import Stage, SweepFolder, SweepRecord
from ablate.spec import digest
from ablate.sweep.driver import Driver, Wanted
from ablate.sweep.study import TUNING_SEED, PlannedArm, Study

log = logging.getLogger(__name__)


def run_study(study: Study, launcher: Launcher) -> None:
    driver = driver_for(study, launcher)
    follow(study, driver, driver.run)
    driver.conclude()


def follow(study: Study, driver: Driver, train: Callable[[list[Wanted]], None]) -> None:
    """Each stage follows from the stored results of the one before, so the same command resumes anywhere."""

    def wanted(planned: PlannedArm, seed: int, lr: float | None) -> Wanted:
        tuning = seed == TUNING_SEED
        stage: Stage = "stress" if study.file.stress else "tune" if tuning else "confirm"
        label = planned.arm.label + (f" lr={lr:g}" if stage != "confirm" else "") + f" seed={seed}" * (not tuning)
        return driver.plan(planned.at(seed, lr), label, planned.arm, stage)

    def arms() -> list[tuple[PlannedArm, ArmRuns]]:
        gathered = gather(driver.record, driver.folder.runs(driver.record), "val_loss")
        return list(zip(study.arms, gathered, strict=True))

    # Rate by rate, so that runs which start together compile different graphs, and none waits for another's.
    rates = sorted(((planned, lr) for planned in study.arms for lr in planned.arm.grid), key=lambda pair: pair[1])
    if study.file.stress:
        train([wanted(p, p.arm.seeds[index], lr) for index in range(study.file.seeds) for p, lr in rates])
        return
    for extension in range(study.file.tune_extensions + 1):
        if not rates:
            break
        log.info("Extending the grid where the best rate is on its edge." if extension else "Tuning.")
        train([wanted(planned, TUNING_SEED, lr) for planned, lr in rates])
        rates = [(planned, lr) for planned, runs in arms() if runs.tuning and (lr := runs.tuning.next_rate())]
    chosen = [
        (planned, runs.lr)
        for planned, runs in arms()
        if runs.tuning is None or (runs.tuning.complete and runs.tuning.best)
    ]
    if chosen:
        log.info("Confirming" + "".join(f"; {planned.arm.label} at {lr:g}" for planned, lr in chosen if lr) + ".")
        # Seed by seed, so that the arms share whatever else the machine is doing.
        train([wanted(p, p.arm.seeds[index], lr) for index in range(study.file.seeds) for p, lr in chosen])


def driver_for(study: Study, launcher: Launcher) -> Driver:
    baseline, file = study.arms[0].arm.name, study.file
    name = study.base.wandb.group or study.path.stem
    asked = digest(study.asked, study.path.name, file.question, file.metric, file.stress)[:6]
    folder = SweepFolder.named(study.base.root, name)
    if folder.exists() and folder.record().asked != asked:
        name = f"{name}-{asked}"
        log.info(f"{folder.path} holds the report of another question or other overrides, so this is {name}.")
    record = SweepRecord(
        name=name,
        asked=asked,
        question=file.question or f"Does any arm differ from {baseline}?",
        design=file.design,
        match=file.match,
        metric="sensitivity" if file.stress else file.metric,
        margin=file.margin,
        arms=[planned.arm for planned in study.arms],
        interactions=study.interactions,
    )
    return Driver(study.planner, launcher, record, study.base)
