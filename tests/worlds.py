"""Made-up losses for `ablate.testing.simulate`, in which the truth is known. The benchmark runs them at length."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ablate.backends.simulated import Simulated
from ablate.method.judge import judge
from ablate.method.plan import Arm, Plan
from ablate.store.metrics import METRICS
from ablate.testing import simulate

NOISE = 0.0106  # of one run, which makes the median paired SD of the published comparisons
BELOW, ABOVE = 0.03, 0.06  # the rise of the loss at an octave from the best rate
WINNERS = ("better", "worse")
DECIDED = (*WINNERS, "equivalent")


@dataclass
class World:
    """The arm called `base` is the baseline. Each arm's best rate is off the grid, within an octave of any other's."""

    seed: int
    effects: dict[str, float]  # at each arm's own best rate
    noise: float = NOISE
    heavy_tails: bool = False
    unequal_noise: bool = False

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.lowest_rate = self.rng.uniform(-8.5, -6.5)  # in octaves; the configured rate is 2**-7
        self.best, self.asked = {}, []

    def __call__(self, run):
        self.asked.append(run)
        place = run.arm, run.rung, run.condition
        if place not in self.best:
            self.best[place] = self.lowest_rate + self.rng.uniform()
        octaves = math.log2(run.lr) - self.best[place]
        error = self.rng.standard_t(3) / math.sqrt(3) if self.heavy_tails else self.rng.normal()
        noise = self.noise * (3 if self.unequal_noise and run.arm != "base" else 1)
        return 2 + self.effects.get(run.arm, 0) + (ABOVE if octaves > 0 else BELOW) * octaves**2 + noise * error

    def runs_of(self, arm):
        return sum(run.arm == arm for run in self.asked)


def sweep_of(variants=1, **settings):
    arms = {f"v{index}": [f"position.theta={1000 + index}"] for index in range(variants)}
    return {"base": ["optimizer.lr=0.0078125"], "arms": {"base": [], **arms}, **settings}


def names_a_winner(seed, variants, seeds, **noise):
    comparisons = simulate(sweep_of(variants, seeds=seeds), World(seed, {}, **noise)).comparisons
    return any(comparison.verdict in WINNERS for comparison in comparisons.values())


def is_equivalent_at_the_margin(seed, seeds, noise=NOISE):
    world = World(seed, {"v0": 0.01 if seed % 2 else -0.01}, noise)
    return simulate(sweep_of(seeds=seeds), world).comparisons["v0"].verdict == "equivalent"


def of_a_large_difference(seed):
    """Whether it was found, and the variant's runs."""
    world = World(seed, {"v0": 0.3})
    verdict = simulate(sweep_of(seeds="auto"), world).comparisons["v0"].verdict
    return verdict == "worse", world.runs_of("v0")


def published_sweeps():
    """For each sweep of the first release: its count of comparisons, and each loss difference with its paired SD."""
    return json.loads((Path(__file__).parent / "published_differences.json").read_text())


def of_a_published_sweep(seed, published):
    """For each of its differences, whether it was decided, and its variant's runs.

    Each difference has a sweep of its own, with that difference's noise in both arms. The other comparisons are
    there as arms without any effect, so that they count in the correction and hand no share of the error rate on.
    """
    outcomes = []
    for index, (difference, paired_sd) in enumerate(published["differences"]):
        world = World(100 * seed + index, {"v0": difference}, paired_sd / math.sqrt(2))
        verdict = simulate(sweep_of(published["comparisons"], seeds="auto"), world).comparisons["v0"].verdict
        outcomes.append((verdict in DECIDED, world.runs_of("v0")))
    return outcomes


@dataclass
class Scaling:
    """L = floor + scale * (worth * FLOPs / reference)^-exponent, where the arm `new` has a worth other than 1."""

    seed: int
    worth: float = 1.18
    exponent: float = 0.3
    growth: float = 1.0  # of the worth, with each tenfold of compute
    noise: float = NOISE
    reference: float = 1e12
    rate_drift: float | None = None  # octaves for each doubling of the compute; None: the rate does not matter

    def __post_init__(self):
        self.rng, self.of_seed, self.asked = np.random.default_rng(self.seed), {}, []
        self.best = {name: -7 + self.rng.uniform(-0.5, 0.5) for name in ("base", "new")}

    def true_worth(self, flops):
        return self.worth * self.growth ** math.log10(flops / self.reference)

    def true_loss(self, arm, flops):
        compute = flops * (self.true_worth(flops) if arm == "new" else 1) / self.reference
        return 1.7 + 0.2 * (compute**-self.exponent - 1) / self.exponent  # 0.14 lower at twice the reference

    def __call__(self, run):
        self.asked.append(run)
        shared = self.of_seed.setdefault(run.seed, self.noise * self.rng.normal())
        loss = self.true_loss(run.arm, run.flops) + shared + self.noise * self.rng.normal()
        if self.rate_drift is None:
            return loss
        best = self.best["new" if run.arm == "new" else "base"] + self.rate_drift * math.log2(
            run.flops / self.reference
        )
        octaves = math.log2(run.lr) - best
        return loss + (ABOVE if octaves > 0 else BELOW) * octaves**2


def scaling_sweep(steps=None, **settings):
    """With `steps` a ladder over budgets, and otherwise `worth`. At 400 steps a run takes about 1e12 FLOPs."""
    base = ["model.d_model=64", "model.n_layers=3", "optimizer.lr=0.0078125"]
    scale = {"ladder": {"train.steps": steps}} if steps else {"worth": True}
    return {"base": base, "arms": {"base": [], "new": ["position.theta=1000"]}, "tune": "none", **scale, **settings}


def covers_the_multiplier(seed, sweep, rung="", **world):
    """None where it gives no multiplier."""
    curve = Scaling(seed, **world)
    found = simulate(sweep, curve).multipliers[f"new at {rung}" if rung else "new"]
    if found.per_flop is None:
        return None
    low, high = found.per_flop.interval
    return (low or 0) <= curve.true_worth(found.flops) <= (high or math.inf)


def covers_the_prediction(seed, sweep, **world):
    """Whether the intervals hold the true loss, and the true difference."""
    curve = Scaling(seed, **world)
    found = simulate(sweep, curve).predictions["new at large"]
    flops = max(run.flops for run in curve.asked)
    loss, gap = curve.true_loss("new", flops), curve.true_loss("new", flops) - curve.true_loss("base", flops)
    (low, high), (least, most) = found.loss_interval, found.difference_interval
    return low <= loss <= high, least <= gap <= most


def multirun_names_a_winner(seed, seeds):
    """On a grid of octaves, at their worst: one arm's best rate is on it, and the other's is between two points."""
    rng, rates = np.random.default_rng(seed), [2.0**octave for octave in range(-2, 3)]
    best = {"base": 0, "v0": -1 / (1 + math.sqrt(ABOVE / BELOW))}  # where both neighbours are equally far short

    def loss(trial):
        (_, arm), ((_, lr),) = trial.cell, trial.setting
        octaves = math.log2(lr) - best[arm]
        return 2 + (ABOVE if octaves > 0 else BELOW) * octaves**2 + NOISE * rng.normal()

    judged_on = list(range(1, seeds))
    arms = [Arm(name=name, baseline=name == "base", seeds=judged_on, tuning_seeds=[0], grid=rates) for name in best]
    plan = Plan(arms=arms, metric=METRICS["val_loss"], procedure="grid")
    (effect,) = judge(plan, Simulated(plan, loss, {arm.cell: arm.name for arm in arms})).comparisons
    return effect.verdict in WINNERS
