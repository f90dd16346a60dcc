"""What a sweep's evidence does not show."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from scipy import special

from ablate.analysis.arms import ArmRuns
from ablate.analysis.metrics import LOSSES
from ablate.analysis.wording import listed
from ablate.records.run import RunRecord
from ablate.records.sweep import SweepRecord
from ablate.terminal import count


def limits(sweep: SweepRecord, arms: Sequence[ArmRuns], margin: float) -> list[str]:
    records = [record for runs in arms for record in runs.records]
    if not records:
        return ["No run has started."]
    return [
        *_scale(records),
        *_tuning(sweep, arms, margin),
        *_matching(sweep, arms),
        *_seeds(sweep, arms),
        *_mixed(records),
        *_timing(sweep),
    ]


def _range(values: Iterable[float], write: Callable[[float], str] = lambda x: f"{float(f'{x:.2g}'):g}") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys([write(ordered[0]), write(ordered[-1])]))


def _scale(records: Sequence[RunRecord]) -> Iterator[str]:
    epochs = f"{_range(r.epochs for r in records)} epochs" if any(r.epochs for r in records) else "all drawn afresh"
    yield (
        f"Scale: {_range((r.params_non_embedding for r in records), count)} non-embedding parameters, trained on "
        f"{_range((r.tokens for r in records), count)} tokens ({_range(r.tokens_per_param for r in records)} "
        f"tokens per parameter, {epochs}). "
        "An effect can shrink or reverse in a larger model or a longer run."
    )
    if any(record.epochs > 1 for record in records):
        yield "Training went past one epoch, so this also measures how the arms cope with repeated text."


def _tuning(sweep: SweepRecord, arms: Sequence[ArmRuns], margin: float) -> Iterator[str]:
    tuned = [runs for runs in arms if runs.tuning]
    if sweep.metric == "sensitivity":
        yield "Sensitivity holds for this grid of rates alone. Curves and costs are of each arm's best rate."
        yield (
            "Not a verdict on quality: an arm that is poor at every rate is insensitive too. A stable rate is one at "
            "which no run stopped being finite or, given 100 steps, ended no better than a unigram model."
        )
        return
    if not tuned:
        yield "Not tuned: no arm had its learning rate searched, so a verdict may only show which arm the rate suits."
        return
    yield (
        "Only the learning rate was tuned, against the same validation text"
        + (", on a seed that the verdicts leave out" if any(runs.arm.seeds for runs in tuned) else "")
        + ". Warmup, weight decay, batch size and init were not."
    )
    if sweep.metric not in (None, *LOSSES):
        yield f"The rates were chosen for the validation loss, and not for {sweep.metric}."
    coarse = [runs for runs in tuned if runs.tuning and (runs.tuning.finer_grid_gain or 0) > margin / 2]
    if coarse:
        gain = max(runs.tuning.finer_grid_gain or 0 for runs in coarse if runs.tuning)
        names = listed([runs.arm.label for runs in coarse])
        yield f"A rate between the grid's points might gain {names} up to {gain:.3f}, by a parabola through the best."


def _matching(sweep: SweepRecord, arms: Sequence[ArmRuns]) -> Iterator[str]:
    baselines = {runs.arm.rung: runs.records[0] for runs in arms if runs.arm.baseline and runs.records}
    pairs = [
        (runs.records[0], baselines[runs.arm.rung]) for runs in arms if runs.records and runs.arm.rung in baselines
    ]

    def gap(key: str) -> float:
        return float(max((abs(getattr(ours, key) / getattr(theirs, key) - 1) for ours, theirs in pairs), default=0))

    if len(pairs) > len(baselines):
        how = {"none": "Not matched", "params": "Matched in parameters", "flops": "Matched in FLOPs"}[sweep.match]
        yield (
            f"{how}: the arms differ from the baseline by up to {gap('params_non_embedding'):.2%} in non-embedding "
            f"parameters, and {gap('flops_per_token'):.2%} in FLOPs per token."
        )
    if gap("tokens"):
        yield "The arms were trained on different numbers of tokens."
    if any(ours.tokenizer_hash != theirs.tokenizer_hash for ours, theirs in pairs):
        yield "The tokenizers differ, so equal numbers of tokens are different amounts of text."


def _seeds(sweep: SweepRecord, arms: Sequence[ArmRuns]) -> Iterator[str]:
    n = min(len(runs.arm.seeds) for runs in arms)
    if n > 1:
        bound = float(special.betaincinv(1, n, 0.975))  # Clopper and Pearson's upper bound for 0 of n
        yield f"{n} seeds that all finish still allow a true divergence rate of up to {bound:.0%}."
    if len({tuple(runs.arm.seeds) for runs in arms}) > 1:
        yield "The arms ran on different seeds, so pairing removes no noise."
    if sweep.earlier_seed_counts:
        earlier = listed([str(seeds) for seeds in sweep.earlier_seed_counts])
        yield (
            f"This sweep was run before with {earlier} seeds. Adding seeds because of what a report showed makes "
            "false findings more likely than the intervals say; confirm on new seeds."
        )


def _timing(sweep: SweepRecord) -> Iterator[str]:
    if (sweep.metric or "").endswith("tokens_per_s"):
        yield "Each run was timed while others shared the machine. `ablate bench` times variants side by side."


def _mixed(records: Sequence[RunRecord]) -> Iterator[str]:
    for key, what, effect in (
        ("code", "version of ablate's code", "a difference may come from that"),
        ("precision", "precision", "a small difference may come from that"),
        ("device_name", "device", "their speeds are not comparable"),
        ("kernel", "attention kernel", "their speeds also compare kernels"),
        ("compile", "choice of compiling", "their speeds are not comparable"),
        ("threads", "number of threads", "their speeds are not comparable"),
    ):
        if len(seen := Counter(str(getattr(record, key)) for record in records)) > 1:
            shares = ", ".join(f"{value} in {runs}" for value, runs in sorted(seen.items()))
            yield f"The runs did not all have the same {what} ({shares}), so {effect}."
