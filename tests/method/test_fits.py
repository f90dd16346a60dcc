"""The fits, on losses whose best setting is known."""

import math

import numpy as np
import pytest
from curves import cliff

from ablate.method.plan import TunedKey
from ablate.method.tuning.curve import Point, sensitivity
from ablate.method.tuning.fits import CarriedFit, Observation, has_held
from ablate.method.tuning.rate_fit import RateFit
from ablate.method.tuning.surface_fit import Space, SurfaceFit, spread_points

CURVATURE = 0.05


def fit_to(losses_by_rate, key="step_size"):
    return RateFit([Observation(0, ((key, lr),), loss) for lr, loss in losses_by_rate.items()])


def parabola(best, rates=(0.25, 0.5, 1, 2, 4)):
    return {lr: 2 + CURVATURE * math.log2(lr / best) ** 2 for lr in rates}


@pytest.mark.parametrize("seed", range(10))
def test_the_best_rate_is_the_parabolas_vertex_under_any_key(seed):
    best = 2 ** np.random.default_rng(seed).uniform(-0.9, 0.9)
    fit = fit_to(parabola(best))
    assert math.log2(fit.best_rate / best) == pytest.approx(0, abs=0.2)
    assert (fit.best, fit.edge) == ((("step_size", fit.best_rate),), None)
    assert fit.lowest_loss == pytest.approx(2, abs=0.005)


@pytest.mark.parametrize("octaves", [-1, 1])
def test_the_shortfall_of_a_rate_is_the_parabolas_rise(octaves):
    fit = fit_to(parabola(1))
    assert fit.shortfall([fit.at(2**octaves)], noise=0.001).mean == pytest.approx(CURVATURE, rel=0.25)
    assert fit.shortfall([fit.at(1)], noise=0.001).mean < 0.1 * CURVATURE


def test_noisier_runs_leave_a_larger_shortfall():
    fit = fit_to(parabola(1, (0.5, 1, 2)))
    quiet, noisy = (fit.shortfall([fit.best], noise) for noise in (0.001, 0.05))
    assert (noisy.mean > quiet.mean, noisy.variance > quiet.variance) == (True, True)


@pytest.mark.parametrize(("best", "edge", "chosen"), [(0.1, "low", 0.25), (9, "high", 4)])
def test_a_best_rate_outside_the_grid_is_not_extrapolated(best, edge, chosen):
    fit = fit_to(parabola(best))
    assert (fit.edge, fit.best_rate) == (edge, chosen)


@pytest.mark.parametrize("beyond", [None, 5.0])
def test_no_rate_is_chosen_towards_a_cliff(beyond):
    fit = fit_to(parabola(1.4, (0.25, 0.5, 1)) | {2: beyond})
    assert (fit.edge, fit.best_rate <= 1) == (None, True)
    assert max(dict(setting)["step_size"] for setting in fit.around_the_best()) <= 1


@pytest.mark.parametrize("edge", [0.3, 0.6, 0.85])
def test_a_loss_that_falls_until_a_cliff_may_be_far_short_and_is_probed_halfway(edge):
    fit = fit_to({lr: 2 + cliff(math.log2(lr) - edge) for lr in (0.5, 1, 2)})
    short = fit.shortfall([fit.at(1)], noise=0.005)
    assert short.mean + 2.8 * math.sqrt(short.variance) > cliff(-edge)
    assert math.log2(dict(fit.towards_the_cliff(noise=0.005))["step_size"]) == pytest.approx(0.5, abs=0.1)


def test_where_every_run_diverged_there_is_no_best_and_the_way_is_down():
    fit = fit_to({1: None, 2: None, 4: None})
    assert (fit.best, fit.edge, fit.lowest_loss) == (None, "low", math.inf)


@pytest.mark.parametrize(("upper", "holds"), [(1.2, True), (0.8, True), (1.9, False), (0.5, False), (9, False)])
def test_a_rate_has_held_within_a_factor_of_one_and_a_half(upper, holds):
    assert has_held(fit_to(parabola(1)), fit_to(parabola(upper))) == holds


def test_a_carried_rate_falls_short_by_the_mean_rise_of_its_drift():
    fit = fit_to(parabola(1))
    own, carried = (of.shortfall([fit.best], 0.01) for of in (fit, CarriedFit(fit, drift=0.25)))
    assert carried.mean - own.mean == pytest.approx(0.046 * 0.25)


@pytest.mark.parametrize("seed", range(5))
def test_a_surface_finds_the_lowest_point_of_a_quadratic(seed):
    keys = [
        TunedKey(key="rate", low=0.25, high=4, is_logarithmic=True, is_whole=False, is_rate=True),
        TunedKey(key="decay", low=0, high=1, is_logarithmic=False, is_whole=False, is_rate=False),
    ]
    space, lowest = Space(keys), np.random.default_rng(seed).uniform(-0.5, 0.5, 2)

    def loss(setting):
        offset = space.point(setting) - lowest
        return 2 + offset @ np.array([[0.1, 0.02], [0.02, 0.08]]) @ offset

    settings = [space.setting(point) for point in spread_points(16, 2)]
    fit = SurfaceFit(space, [Observation(0, setting, loss(setting)) for setting in settings])
    assert loss(fit.best) == pytest.approx(2, abs=0.002)
    assert (fit.edge, fit.best_rate) == (None, dict(fit.best)["rate"])


def test_sensitivity_caps_each_loss_at_its_initial_value():
    points = [Point(lr=lr, loss=loss, initial_loss=5.0) for lr, loss in enumerate([3.0, 2.0, 9.0, None])]
    assert sensitivity(points) == pytest.approx((1 + 0 + 3 + 3) / 4)
