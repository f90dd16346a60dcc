"""Why the results of some arms cannot be compared at all."""

from collections.abc import Iterable, Sequence

from ablate.analysis.arms import ArmRuns
from ablate.analysis.metrics import Metric
from ablate.records.sweep_folder import SweepRecord

SCORED_ANEW = "its runs have since been scored on other text of that name. The same command scores them again"
ONE_SEED = "its one seed chose the learning rates, which leaves none to judge them on"


def was_scored_anew(sweep: SweepRecord, arms: Iterable[ArmRuns]) -> bool:
    """Whether another command has since scored its runs on other text of the same name."""
    scored = (sweep.metric or "").rpartition("/")[0]
    hashes = {record.scored_on.get(scored) for runs in arms for record in runs.records}
    return sweep.scored_on is not None and bool(hashes - {None, sweep.scored_on})


def incomparable(involved: Sequence[ArmRuns], metric: Metric) -> str | None:
    if len({len(runs.arm.seeds) for runs in involved}) > 1:
        return "the arms have different numbers of seeds"
    if len({record.val_hash for runs in involved for record in runs.records}) > 1:
        return "the arms were scored on different validation text"
    for runs in involved if metric.name != "sensitivity" else ():
        if any(record.status == "finished" and metric.of(record) is None for record in runs.records):
            return f"{runs.arm.name} has no {metric.name}: {metric.absent or 'it has not been measured'}"
    records = [record for runs in involved for record in runs.records]
    scored = metric.name.rpartition("/")[0]
    if len({record.scored_on.get(scored) for record in records} - {None}) > 1:
        return f"the arms were scored on different versions of {scored}"
    if (
        metric.unit == "nats per token"
        and metric.name != "sensitivity"
        and len({record.tokenizer_hash for record in records}) > 1
    ):
        return "a loss per token means nothing across tokenizers"
    if "spike" in metric.name and len({record.measures.get("spike_window") for record in records} - {None}) > 1:
        return "the arms' spike scores have different windows"
    return None
