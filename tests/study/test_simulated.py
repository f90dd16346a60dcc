"""The real protocol on made-up losses. benchmarks/verdicts.py runs the same at length."""

import math
import random

import numpy as np
import pytest
import worlds
import yaml
from scipy import stats
from worlds import World, sweep_of

from ablate import UsageError
from ablate.testing import simulate


def at_most_5_percent(outcomes):
    """False only for a count that a true rate of 5% gives less than once in 200."""
    return sum(outcomes) <= stats.binom.ppf(0.995, len(outcomes), 0.05)


@pytest.mark.parametrize("truth", worlds.ERRORS)
@pytest.mark.thorough
def test_false_verdicts_are_rare(truth):
    """So few sweeps show only an error of a quarter or more, which a method that overlooks these truths has."""
    assert at_most_5_percent([worlds.ERRORS[truth](seed) for seed in range(20 if truth in worlds.SLOW else 40)])


def test_a_large_difference_is_decided_at_once_and_with_a_narrow_interval():
    courses = [worlds.course(seed, -0.3) for seed in range(100)]
    assert {comparison.verdict for comparison, _ in courses} == {"better"}
    assert np.mean([runs for _, runs in courses]) <= 6
    low, high = np.transpose([comparison.interval for comparison, _ in courses])
    assert np.mean((low < -0.3) & (high > -0.3)) >= 0.95
    assert np.median(high - low) / 2 < 0.06


@pytest.mark.parametrize(("seek", "most_runs"), [("verdicts", 17), ("gains", 11)])
def test_the_published_gains_are_found(seek, most_runs):
    courses = [worlds.published_course(seed, seek=seek) for seed in range(144)]
    assert np.mean([effect.verdict == "better" for truth, effect, _ in courses if truth <= -0.02]) >= 0.85
    assert np.mean([runs for _, _, runs in courses]) <= most_runs


@pytest.mark.parametrize(("effect", "verdict", "most_runs"), [(-0.02, "better", 6), (0, "equivalent", 8)])
def test_at_scale_few_runs_decide(effect, verdict, most_runs):
    courses = [worlds.course(seed, effect, **worlds.AT_SCALE) for seed in range(100)]
    assert np.mean([comparison.verdict == verdict for comparison, _ in courses]) >= 0.9
    assert np.mean([runs for _, runs in courses]) <= most_runs


def test_without_tuning_one_look_is_the_paired_t_interval():
    losses = {}

    def loss(run):
        return losses.setdefault((run.arm, run.seed), random.Random(f"{run.arm}{run.seed}").gauss(2, 0.1))

    result = simulate(sweep_of(tune="none", seeds=6), loss)
    base, variant = ([losses[arm, seed] for seed in range(6)] for arm in ("base", "v0"))
    assert result.comparisons["v0"].interval == pytest.approx(stats.ttest_rel(variant, base).confidence_interval())
    assert result.run_count == 12


def test_a_winner_hands_its_share_of_the_error_rate_on():
    """Holm: p = 0.035 is no finding beside an undecided arm, and is one beside a clear winner."""
    wobble = np.array([-2, -1, 0, 1, 2]) / math.sqrt(2.5)
    mean = stats.t.isf(0.035 / 2, 4) / math.sqrt(5)

    def verdict_beside(other):
        effects = {"base": np.zeros(5), "v0": mean + wobble, "v1": other + wobble}
        result = simulate(sweep_of(2, tune="none", seeds=5), lambda run: 9 + run.seed + effects[run.arm][run.seed])
        return result.comparisons["v0"].verdict

    assert (verdict_beside(0), verdict_beside(50)) == ("inconclusive", "worse")


def test_each_arm_stops_once_it_is_decided():
    world = World(1, {"v0": 0.3, "v1": 0.012})
    comparisons = simulate(sweep_of(2, seeds="auto"), world).comparisons
    assert comparisons["v0"].seeds == 2 < comparisons["v1"].seeds
    assert max(run.seed for run in world.asked if run.arm == "v0" and run.seed < 1000) == 1


@pytest.mark.parametrize("bound", [{"max_seeds": 7}, {"budget": 25}], ids=str)
def test_a_bound_ends_the_same_course_earlier(bound):
    bounded, free = World(3, {}), World(3, {})
    result = simulate(sweep_of(futility=0, **bound), bounded)
    simulate(sweep_of(futility=0), free)
    assert (result.comparisons["v0"].verdict, result.comparisons["v0"].seeds) == ("inconclusive", 7)
    assert result.run_count <= 25 < len(free.asked)
    assert bounded.asked == free.asked[: len(bounded.asked)]


def test_rates_are_chosen_between_the_points_of_the_grid():
    def shortfall(seed):
        world = World(seed, {})
        simulate(sweep_of(seeds=1), world)
        return abs(math.log2(world.asked[-1].lr) - world.best["v0", ""])

    assert np.mean([shortfall(seed) for seed in range(100)]) < 0.18  # the nearest grid point is 0.25 away on average


def test_an_arm_may_have_its_own_centre_or_grid():
    arms = {"base": [], "post": ["norm_placement=post", "optimizer.lr=1e-3"], "muon": ["optimizer=muon"]}
    world = World(0, {})
    simulate({"arms": arms, "tune": {"arms": {"muon": {"optimizer.lr": [0.002, 0.02, 0.2]}}}}, world)
    first = {name: [run.lr for run in world.asked if run.arm == name][:3] for name in arms}
    assert (first["post"], first["muon"]) == ([5e-4, 1e-3, 2e-3], [0.002, 0.02, 0.2])


def test_another_key_is_tuned_for_one_arm_on_an_equal_budget():
    world = World(0, {}, noise=0.002)

    def loss(run):
        return world(run) + (run.arm == "v0") * 0.05 * math.log2(run.config["optimizer.weight_decay"] / 0.3) ** 2

    simulate(sweep_of(tune={"arms": {"v0": {"optimizer.weight_decay": [0.05, 1.0]}}}, tune_budget=16), loss)
    tuning = [run.arm for run in world.asked if run.seed >= 1_000_000]
    assert tuning.count("base") == tuning.count("v0") == 16
    assert world.asked[-1].config.optimizer.weight_decay == pytest.approx(0.3, rel=0.25)
    assert len({run.config.optimizer.weight_decay for run in world.asked if run.arm == "base"}) == 1


def test_conditions_are_pooled_seed_by_seed():
    def loss(run):
        effect = {"optimizer=adamw": 0.1, "optimizer=muon": 0.3}[run.condition] * (run.arm == "v0")
        return 2 + effect + random.Random(str(run)).gauss(0, 0.005)

    found = simulate(sweep_of(across={"optimizer": ["adamw", "muon"]}, tune="none"), loss).comparisons
    assert [found[f"v0 at optimizer={name}"].difference for name in ("adamw", "muon")] == pytest.approx(
        [0.1, 0.3], abs=0.01
    )
    assert (found["v0"].verdict, found["v0"].difference) == ("worse", pytest.approx(0.2, abs=0.01))


def test_screening_confirms_the_best_on_fresh_seeds():
    world = World(0, {"v3": -0.2, "v5": -0.1})
    found = simulate(sweep_of(8, screen=2), world).comparisons
    assert {name for name, own in found.items() if own.verdict != "withheld"} == {"v3", "v5"}
    assert found["v3"].verdict == found["v5"].verdict == "better"
    assert {run.arm for run in world.asked if run.seed < 5} == {"base", "v3", "v5"}


@pytest.mark.parametrize(("solved", "verdict"), [(17, "better"), (4, "inconclusive")])
def test_a_task_that_is_solved_or_not_gets_a_test_of_proportions(solved, verdict):
    sweep = sweep_of(metric="accuracy", tune="none", seeds=20) | {"base": ["data=recall"]}
    found = simulate(sweep, lambda run: 0.99 if run.seed < (solved if run.arm == "v0" else 2) else 0.05).comparisons[
        "v0"
    ]
    assert found.verdict == verdict
    assert -1 <= found.interval[0] < found.difference < found.interval[1] <= 1
    assert found.p_value == pytest.approx(stats.fisher_exact([[solved, 20 - solved], [2, 18]]).pvalue)


def test_one_divergence_in_many_seeds_is_a_rate_with_its_interval():
    world = World(0, {"v0": 0.3})
    found = simulate(sweep_of(seeds=40), lambda run: None if (run.arm, run.seed) == ("v0", 7) else world(run))
    exact = stats.binomtest(1, 40).proportion_ci()
    assert found.comparisons["v0"].verdict == "worse"
    assert f"(2.5%, interval {100 * exact.low:.2g}% to {100 * exact.high:.2g}%)" in found.comparisons["v0"].reason


def test_a_sweep_is_a_path_or_its_content(tmp_path):
    (path := tmp_path / "study.yaml").write_text(yaml.safe_dump(sweep_of()))
    assert simulate(path, World(0, {})) == simulate(sweep_of(), World(0, {}))
    with pytest.raises(UsageError, match="number of runs"):
        simulate(sweep_of(seeds="auto", budget="8h"), World(0, {}))
