"""What the rungs of a ladder have to share: one validation text, and over budgets one trunk."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ablate.analysis.prediction import LEAST_RUNGS
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec
from ablate.optim.schedules import Constant, WarmupStableDecay
from ablate.records.sweep_folder import Arm
from ablate.spec import key_of, within

WORTH_BUDGETS = (0.5, 2)  # times the baseline's steps
_EVALUATIONS = 8  # of a trunk


@dataclass
class Sharing:
    overrides: list[str] = field(default_factory=list)  # for every rung
    has_trunk: bool = False
    notices: list[str] = field(default_factory=list)


def sharing_for(
    specs: Sequence[RunSpec], predicted: Sequence[RunSpec], asked: Sequence[str], of_rungs: Sequence[str]
) -> Sharing:
    """`specs` are the baseline's at each rung. `asked` are all the user's overrides, and `of_rungs` the rungs' own."""
    sharing, keys = Sharing(), {key_of(line).removesuffix("*") for line in asked}
    rung_keys = {key_of(line).removesuffix("*") for line in of_rungs}
    # A stream's held-out text follows from how much of it is read.
    for name, deciding in (("val_bytes", specs), ("max_tokens", [*specs, *predicted])):
        values = {getattr(spec.data, name, None) for spec in [*specs, *predicted]}
        if len(values) > 1 and None not in values and f"data.{name}" not in rung_keys:
            most = max(getattr(spec.data, name) for spec in deciding)
            sharing.overrides.append(f"data.{name}={most}")
            sharing.notices.append(f"Every rung has data.{name}={most}, so that one validation text serves all.")
    if differ_only_in_budget(specs):
        _add_trunk(sharing, specs, keys, by_tokens_per_param="train.tokens_per_param" in rung_keys)
    return sharing


def differ_only_in_budget(specs: Sequence[RunSpec]) -> bool:
    rest = [
        (spec.identity() | {"train.steps": 0}, spec.data.dump() | {"max_tokens": 0}, spec.tokenizer) for spec in specs
    ]
    return all(own == rest[0] for own in rest) and len({spec.train.steps for spec in specs}) > 1


def _add_trunk(sharing: Sharing, specs: Sequence[RunSpec], keys: set[str], *, by_tokens_per_param: bool) -> None:
    schedule, steps = specs[0].schedule, [spec.train.steps for spec in specs]
    if not isinstance(schedule, WarmupStableDecay | Constant):
        is_chosen = any(within(key, ["schedule"]) and key != "schedule.warmup" for key in keys)
        if is_chosen or schedule.kind != "cosine" or not by_tokens_per_param:
            sharing.notices.append("With schedule=wsd these budgets would share one trunk, and take less time.")
            return
        sharing.overrides.append("schedule=wsd")
    if not schedule.has_fixed_warmup:
        sharing.overrides.append(f"schedule.warmup={schedule.warmup_steps(min(steps))}")
    changes = [line for line in sharing.overrides if within(key_of(line), ["schedule"])]
    if "train.eval_every" not in keys:
        sharing.overrides.append(f"train.eval_every={max(1, max(steps) // _EVALUATIONS)}")
    sharing.has_trunk = True
    how = f", with {' '.join(changes)}" if changes else ""
    sharing.notices.append(f"The budgets share one trunk for each seed{how}.")


def link_rates(rungs: Sequence[Arm], on_trunk: Sequence[str], *, transfers: bool) -> None:
    """Say where each rung of one arm gets its learning rate. `rungs` rise in compute, and all have a search."""
    if transfers:
        for place, (below, arm) in enumerate(itertools.pairwise(rungs)):
            _link(arm, below, "if_held" if place else "never")
    elif sharers := [arm for arm in rungs if arm.rung in on_trunk]:
        own = [arm for arm in sharers if not arm.predicted]
        middle = own[(len(own) - 1) // 2]
        for arm in sharers:
            if arm is not middle:
                _link(arm, middle, "always")


def _link(arm: Arm, source: Arm, takes_rate: Literal["never", "if_held", "always"]) -> None:
    assert arm.search is not None
    arm.search = arm.search.model_copy(
        update={"source": source.cell, "takes_rate": takes_rate, "follows_baseline": True}
    )


def check_predictable(baselines: Sequence[Arm]) -> None:
    """Of one condition."""
    ladder = {arm.flops for arm in baselines if not arm.predicted}
    if len(ladder) < LEAST_RUNGS:
        raise UsageError(f"predict: needs a ladder of at least {LEAST_RUNGS} rungs that differ in compute.")
    for arm in baselines:
        if arm.predicted and arm.flops <= max(ladder):
            raise UsageError(f"predict.{arm.ladder_rung}: it takes no more compute than the ladder's largest rung.")
