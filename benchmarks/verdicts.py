"""How often the protocol errs and how soon it decides, in simulated sweeps. docs/method.md has the figures.

python benchmarks/verdicts.py [looks] [null] [multirun] [margin] [published] [large] [SWEEPS]
"""

import functools
import math
import multiprocessing
import sys

import common  # noqa: F401  (it puts the tests' helpers on the path)
import numpy as np
import worlds
from scipy import stats

from ablate.method.stats.intervals import level_at, looks_up_to

SWEEPS = next((int(word) for word in sys.argv[1:] if word.isdigit()), 10_000)
SEED_COUNTS = (5, 20, "auto")
NULL_WORLDS = {
    "equal arms": {"variants": 1},
    "heavy tails": {"variants": 1, "heavy_tails": True},
    "unequal noise": {"variants": 1, "unequal_noise": True},
    "10 comparisons": {"variants": 10},
}


def over_seeds(function, count=SWEEPS, **arguments):
    with multiprocessing.get_context("fork").Pool() as pool:
        return np.array(pool.map(functools.partial(function, **arguments), range(count)))


def looks():
    """The error of all looks up to 40 seeds, for normal differences, as a share of the error rate."""
    alphas, rng = (0.05, 0.025, 0.0125, 0.005, 0.003, 0.001), np.random.default_rng(0)
    errors, batches, batch = np.zeros(len(alphas)), SWEEPS // 250, 100_000
    for _ in range(batches):
        draws = rng.standard_normal((batch, 40))
        seeds = np.array(looks_up_to(40))
        sums, squares = draws.cumsum(1)[:, seeds - 1], (draws**2).cumsum(1)[:, seeds - 1]
        t = np.abs(sums) / np.sqrt(seeds * (squares - sums**2 / seeds) / (seeds - 1))
        for index, alpha in enumerate(alphas):
            critical = stats.t.isf([level_at(count, alpha) / 2 for count in seeds], seeds - 1)
            errors[index] += (t > critical).any(1).mean() / batches
    for alpha, error in zip(alphas, errors, strict=True):
        print(f"at an error rate of {alpha}, the looks spend {error / alpha:.1%} of it", flush=True)


def null():
    for name, world in NULL_WORLDS.items():
        shares = [f"{over_seeds(worlds.names_a_winner, seeds=seeds, **world).mean():.2%}" for seeds in SEED_COUNTS]
        print(f"a winner, with {name}, at {SEED_COUNTS} seeds: {shares}", flush=True)


def multirun():
    shares = [f"{over_seeds(worlds.multirun_names_a_winner, seeds=seeds).mean():.2%}" for seeds in (3, 5, 20)]
    print(f"a winner in a multirun, at 3, 5 and 20 seeds: {shares}", flush=True)


def margin():
    for noise in (worlds.NOISE, worlds.NOISE / 4):
        outcomes = [over_seeds(worlds.is_equivalent_at_the_margin, seeds=seeds, noise=noise) for seeds in SEED_COUNTS]
        shares = [f"{outcome.mean():.2%}" for outcome in outcomes]
        print(f"equivalent at the margin, with noise {noise}, at {SEED_COUNTS} seeds: {shares}", flush=True)


def published():
    repeats = math.ceil(SWEEPS / 500)
    by_sweep = [
        over_seeds(worlds.of_a_published_sweep, repeats, published=sweep)
        for sweep in worlds.published_sweeps().values()
    ]
    outcomes = np.concatenate(by_sweep, axis=1)
    decided, runs = outcomes.mean((0, 1))
    print(f"{outcomes.shape[1]} published differences, {repeats} times each: {decided:.1%} decided, at {runs:.1f} runs")


def large():
    found, runs = over_seeds(worlds.of_a_large_difference).mean(0)
    print(f"a difference of 0.3: {found:.2%} decided, at {runs:.2f} runs of the variant", flush=True)


if __name__ == "__main__":
    studies = (looks, large, published, margin, multirun, null)
    for study in [study for study in studies if study.__name__ in sys.argv] or studies:
        study()
