"""What the rungs of a ladder have to share: one validation text, and over budgets one trunk."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ablate.config.composer import Composer
from ablate.config.layers import TEXT_GROUPS, Layers, merged_files
from ablate.config.overrides import Changes, as_overrides
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec
from ablate.method.plan import Arm
from ablate.method.scaling.prediction import LEAST_RUNGS
from ablate.optim.schedules import Constant, WarmupStableDecay
from ablate.spec import key_of, within
from ablate.study.designs import Place
from ablate.study.file import SweepFile
from ablate.study.stacking import TOKENS_PER_PARAM

WORTH_BUDGETS = (0.5, 2)  # times the baseline's steps
MOST_WORTH_SEEDS = 5  # of those budgets under `seeds: auto`. The curve is steep, so its noise soon stops mattering.
_EVALUATIONS = 8  # of a trunk


@dataclass
class Sharing:
    options: list[str] = field(default_factory=list)  # that every rung chooses
    changes: dict[str, float] = field(default_factory=dict)  # for every rung
    on_trunk: list[str] = field(default_factory=list)  # the rungs that share one
    notices: list[str] = field(default_factory=list)


def shared_text(composer: Composer, rungs: Sequence[Sequence[str]], arms: Iterable[Sequence[str]]) -> list[str]:
    """Where the rungs' sizes bring different data or tokenizers, the choices that give all of them the widest one's.

    `rungs` are all the overrides of each rung. `arms` are those of each arm, and what their files choose stays.
    """
    layers = [composer.layers(overrides) for overrides in rungs]
    differing = [
        group
        for group in TEXT_GROUPS
        if all(group in rung.left_to_size for rung in layers) and len({rung.options[group] for rung in layers}) > 1
    ]
    if not differing:
        return []
    of_arms = {group for overrides in arms for file in composer.layers(overrides).files for group in file.chooses}
    widest = max(layers, key=_width_of_size)
    return [f"{group}={widest.options[group]}" for group in differing if group not in of_arms]


def _width_of_size(layers: Layers) -> int:
    width = merged_files(file for file in layers.files if file.group == "size").get("model", {}).get("d_model")
    return width if isinstance(width, int) else 0


def one_stream(specs: Sequence[RunSpec]) -> Changes:
    """Arms that would each read a dataset up to their own budget read as much as the longest, to hold out one text."""
    amounts = [getattr(spec.data, "max_tokens", None) for spec in specs]
    follow_their_budgets = amounts == [spec.train.tokens for spec in specs]
    if not follow_their_budgets or len(set(amounts)) == 1:
        return {}
    return {"data.max_tokens": max(spec.train.tokens for spec in specs)}


def sharing_for(file: SweepFile, rungs: Sequence[Place], specs: Sequence[RunSpec], first_keys: set[str]) -> Sharing:
    """What the rungs of one condition share.

    `specs` are the baseline's at each, and `first_keys` those that it sets at the first.
    """
    sharing = Sharing()
    of_ladder = [spec for rung, spec in zip(rungs, specs, strict=True) if not rung.predicted]
    rung_keys = {key_of(line).removesuffix("*") for rung in rungs for line in rung.overrides}
    # A stream's held-out text follows from how much of it is read.
    if file.worth and getattr(specs[0].data, "max_tokens", None) == specs[0].train.tokens:
        sharing.changes["data.max_tokens"] = round(specs[0].train.tokens * max(WORTH_BUDGETS))
    for name, deciding in (("val_bytes", of_ladder), ("max_tokens", specs)):
        values = {getattr(spec.data, name, None) for spec in specs}
        if len(values) > 1 and None not in values and f"data.{name}" not in rung_keys:
            most = max(getattr(spec.data, name) for spec in deciding)
            sharing.changes[f"data.{name}"] = most
            sharing.notices.append(f"Every rung has data.{name}={most}, so that one validation text serves all.")

    keys = rung_keys | {key.removesuffix("*") for key in first_keys}
    if _differ_only_in_budget(of_ladder) and _add_trunk(sharing, of_ladder, keys, TOKENS_PER_PARAM in rung_keys):
        for rung, spec in zip(rungs, specs, strict=True):
            if not rung.predicted or _differ_only_in_budget([of_ladder[0], spec]):
                sharing.on_trunk.append(rung.name)
        if file.tune and file.tune.transfers:
            sharing.notices.append("With tune: transfer, only the budgets that end up with one learning rate share it.")
    return sharing


def at_another_budget(spec: RunSpec, factor: float) -> Changes:
    """Other steps, with what would otherwise follow them held as it is."""
    steps = max(1, round(factor * spec.train.steps))
    changes = {TOKENS_PER_PARAM: None, "train.steps": steps, "train.eval_every": spec.train.eval_every}
    if streamed := getattr(spec.data, "max_tokens", None):
        changes["data.max_tokens"] = streamed
    return changes


def _differ_only_in_budget(specs: Sequence[RunSpec]) -> bool:
    rest = [
        (spec.identity() | {"train.steps": 0}, spec.data.dump() | {"max_tokens": 0}, spec.tokenizer) for spec in specs
    ]
    return all(spec == rest[0] for spec in rest) and len({spec.train.steps for spec in specs}) > 1


def _add_trunk(sharing: Sharing, specs: Sequence[RunSpec], keys: set[str], by_tokens_per_param: bool) -> bool:
    """Returns whether the schedule allows one. `keys` are those that the user has set."""
    schedule = specs[0].schedule
    steps = [spec.train.steps for spec in specs]
    if not isinstance(schedule, WarmupStableDecay | Constant):
        is_chosen = any(within(key, ["schedule"]) and key != "schedule.warmup" for key in keys)
        if is_chosen or schedule.kind != "cosine" or not by_tokens_per_param:
            sharing.notices.append("With schedule=wsd these budgets would share one trunk, and take less time.")
            return False
        sharing.options.append("schedule=wsd")
    if not schedule.has_fixed_warmup:
        sharing.changes["schedule.warmup"] = schedule.warmup_steps(min(steps))
    changes = [*sharing.options, *(line for line in as_overrides(sharing.changes) if line.startswith("schedule."))]
    if "train.eval_every" not in keys:
        sharing.changes["train.eval_every"] = max(1, max(steps) // _EVALUATIONS)
    how = f", with {' '.join(changes)}" if changes else ""
    sharing.notices.append(f"The budgets share one trunk for each seed{how}.")
    return True


def link_rates(arms: Sequence[Arm], on_trunk: Sequence[str], *, transfers: bool) -> None:
    """Say where each rung of each tuned arm gets its learning rate."""
    compute = {arm.rung: arm.flops for arm in arms if arm.baseline}
    ladders: dict[tuple[str, str], list[Arm]] = {}
    for arm in sorted(arms, key=lambda arm: (arm.predicted, compute[arm.rung])):
        if arm.search:
            ladders.setdefault((arm.condition, arm.name), []).append(arm)
    for rungs in ladders.values():
        _link_rungs(rungs, on_trunk, transfers)


def _link_rungs(rungs: Sequence[Arm], on_trunk: Sequence[str], transfers: bool) -> None:
    if transfers:
        for place, (below, arm) in enumerate(itertools.pairwise(rungs)):
            _link(arm, below, "if_held" if place else "never")
    elif sharers := [arm for arm in rungs if arm.rung in on_trunk]:
        on_ladder = [arm for arm in sharers if not arm.predicted]
        middle = on_ladder[(len(on_ladder) - 1) // 2]
        for arm in sharers:
            if arm is not middle:
                _link(arm, middle, "always")


def _link(arm: Arm, source: Arm, takes_rate: Literal["never", "if_held", "always"]) -> None:
    assert arm.search is not None
    arm.search = arm.search.model_copy(
        update={"source": source.cell, "takes_rate": takes_rate, "follows_baseline": True}
    )


def check_predictable(baselines: Sequence[Arm]) -> None:
    """Refuse the rungs of one condition if nothing can be predicted from them."""
    ladder = {arm.flops for arm in baselines if not arm.predicted}
    if len(ladder) < LEAST_RUNGS:
        raise UsageError(f"predict: needs a ladder of at least {LEAST_RUNGS} rungs that differ in compute.")
    for arm in baselines:
        if arm.predicted and arm.flops <= max(ladder):
            raise UsageError(f"predict.{arm.ladder_rung}: it takes no more compute than the ladder's largest rung.")
