"""A sweep's findings as they are stored, or as its runs give them now. Nothing here draws or writes."""

from ablate.analysis.arms import ArmRuns, Runs, choose_metric, gather
from ablate.analysis.findings import Findings
from ablate.analysis.ideas import ideas_tried
from ablate.analysis.judge import findings
from ablate.records.files import Damaged
from ablate.records.sweep_folder import SweepFolder, SweepRecord, readable_sweeps


def stored_report(folder: SweepFolder) -> Findings | None:
    try:
        return Findings.read(folder.report)
    except (FileNotFoundError, Damaged):
        return None


def judged(folder: SweepFolder, sweep: SweepRecord, runs: Runs) -> tuple[Findings, list[ArmRuns], str]:
    """The findings, the runs by arm, and the metric that gives losses their unit."""
    metric = choose_metric(runs, sweep.metric)
    arms = gather(sweep, runs, metric)
    others = [other for home, other in readable_sweeps(folder.store.root) if home.path.name != folder.path.name]
    return findings(sweep, arms, metric, folder.predictions(), ideas_tried(sweep, others)), arms, metric
