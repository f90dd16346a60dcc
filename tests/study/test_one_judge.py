"""The same losses give the same answer by every route."""

import json
import math
import shutil

import numpy as np
import pytest
from synthetic import draw_nothing, launch_with

import ablate as library
from ablate.method.tuning.fits import Shortfall
from ablate.method.tuning.rate_fit import RateFit
from ablate.testing import simulate

RATES = [0.007999, 0.008, 0.008001]  # so near each other that tuning chooses one of them
FIRST_THETA = 1000


class Losses:
    """A table of losses by arm and seed, from 1. The arms differ in `position.theta`."""

    def __init__(self, case, diverges):
        rng = np.random.default_rng(case)
        self.variants, self.seeds = 1 + case % 3, 10 if diverges else int(rng.integers(3, 7))
        effects = [0, *rng.choice([0, 0.004, -0.02, 0.05, -0.1], self.variants)]
        shared, noise = rng.normal(2, 0.02, self.seeds + 1), rng.choice([0.001, 0.01])
        self.table = [list(shared + effect + rng.normal(0, noise, self.seeds + 1)) for effect in effects]
        if diverges:
            self.table[1][3] = None
        self.thetas = [FIRST_THETA + arm for arm in range(len(effects))]

    def at(self, theta, seed, lr):
        loss = self.table[int(theta) - FIRST_THETA][seed if seed <= self.seeds else 0]
        return loss and loss + 0.3 * math.log2(lr / RATES[1]) ** 2

    def sweep(self, **settings):
        arms = {f"theta={theta}": [f"position.theta={theta}"] for theta in self.thetas}
        return {"base": ["seed=1"], "arms": arms, "seeds": self.seeds, **settings}


def answer(effects):
    keys = ("verdict", "difference", "interval", "p_value", "seeds", "seeds_needed")
    rounded = json.loads(json.dumps(effects, default=vars), parse_float=lambda text: round(float(text), 7))
    return [[effect[key] for key in keys] for effect in rounded]


@pytest.fixture
def asked(ablate, quick, out, tmp_path, monkeypatch):
    draw_nothing(monkeypatch)

    def ask(*arguments, sweep=None):
        if sweep:
            (tmp_path / "asked.yaml").write_text(json.dumps(sweep))
            arguments = "sweep", tmp_path / "asked.yaml", *quick, *arguments
        result = ablate(*arguments, "--json")
        assert result.code == 0, result.text
        return answer(json.loads(result.out)["comparisons"])

    return ask


def simulated(sweep, loss_of):
    found = simulate(sweep, lambda run: loss_of(run.config["position.theta"], run.seed, run.lr))
    return answer(list(found.comparisons.values()))


@pytest.mark.parametrize(("case", "diverges"), [(0, False), (1, False), (2, False), (3, True), (6, False)])
def test_losses_at_one_rate(case, diverges, asked, out, monkeypatch):
    losses = Losses(case, diverges)
    sweep = losses.sweep(tune="none")
    sweep["base"].append(f"optimizer.lr={RATES[1]}")
    launch_with(monkeypatch, lambda spec: losses.at(spec.position.theta, spec.seed, spec.optimizer.lr))
    expected = asked(sweep=sweep)
    assert "withheld" not in [verdict for verdict, *_ in expected]
    assert simulated(sweep, losses.at) == expected
    assert asked("compare", *(f"position.theta={theta}" for theta in losses.thetas), "--dir", out) == expected
    if losses.variants == 1:
        assert answer([library.compare(*(of_arm[1:] for of_arm in losses.table))]) == expected
    shutil.rmtree(out / "runs")
    (out / "runs").mkdir()
    (out / "sweeps" / "asked" / "report.json").unlink()
    assert asked("report", out) == expected

    def stressed(theta, seed, lr):
        """Its sensitivity over two rates is the table's loss."""
        return 0.5 + (2 * losses.at(theta, seed, RATES[1]) if lr > 0.01 else 0)

    if not diverges:
        launch_with(monkeypatch, lambda spec: stressed(spec.position.theta, spec.seed, spec.optimizer.lr))
        stress = losses.sweep(stress=[0.001, 0.1])
        assert asked(sweep=stress) == simulated(stress, stressed) == expected


@pytest.mark.parametrize(("case", "diverges"), [(4, False), (5, False), (9, True)])
def test_losses_over_a_grid_of_rates(case, diverges, asked, quick, out, monkeypatch):
    """A grid has more runs to judge its tuning by than a search has, so the error of tuning is left out."""
    monkeypatch.setattr(RateFit, "shortfall", lambda fit, used, noise: Shortfall(0.0, 0.0))
    losses = Losses(case, diverges)
    launch_with(monkeypatch, lambda spec: losses.at(spec.position.theta, spec.seed, spec.optimizer.lr))
    thetas, rates = (",".join(map(str, values)) for values in (losses.thetas, RATES))
    lists = [f"position.theta={thetas}", f"optimizer.lr={rates}"]
    expected = asked("-m", *quick, *lists, f"seed=range(0,{losses.seeds + 1})")
    assert "withheld" not in [verdict for verdict, *_ in expected]
    shutil.rmtree(out / "sweeps")  # so that nobody has planned these runs
    assert asked("compare", *(f"position.theta={theta}" for theta in losses.thetas), "--dir", out) == expected

    sweep = losses.sweep(tune={"optimizer.lr": RATES})
    assert asked(sweep=sweep) == simulated(sweep, losses.at) == expected
    assert asked("sweep", *lists, *quick, "seed=1", f"seeds={losses.seeds}") == expected
