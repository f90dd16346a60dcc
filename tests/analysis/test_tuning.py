from types import SimpleNamespace

import pytest

from ablate.analysis.tuning import tune


def run(loss):
    return SimpleNamespace(done=True, status="finished", val_loss=loss, initial_loss=None, measures={})


@pytest.mark.parametrize(("floor", "gain"), [(2.0, 0.0625), (-0.05, 0.0125)])
def test_a_finer_grid_gains_down_to_the_vertex_but_not_below_no_loss(floor, gain):
    """The loss is floor + (x - 1.25)^2 at rates of 2^x, so the best point is 0.0625 above the floor."""
    runs = {2.0**x: [run(floor + (x - 1.25) ** 2)] for x in range(3)}
    assert tune(runs, list(runs), "val_loss").finer_grid_gain == pytest.approx(gain)
