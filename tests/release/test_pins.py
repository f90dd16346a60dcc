"""Every option computes what it did when it was pinned, or else a numerics version says that it does not."""

import json
import runpy
from pathlib import Path

import pytest

PINS = runpy.run_path(str(Path(__file__).with_name("pins.py")))
PINNED = json.loads(PINS["FILE"].read_text())
# Other vector units and matrix libraries move the first loss by 1e-6. Training amplifies that, up to 8e-4.
LOSS_TOLERANCES = [3e-5, 3e-4, *[3e-3] * 5]
RISE = "If this is meant, raise the part's version in ablate/store/numerics.py, and run tests/release/pins.py."
RISE += " If only the last loss has moved, raise SCORING in ablate/store/scoring.py instead."


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("pins")
    PINS["write_data"](home)
    return home


def check(case, home):
    pinned, found = PINNED[case], PINS["measure"](case, home)
    assert found["hash"] == pinned["hash"], "A hash never changes, or stored runs would be orphaned."
    assert found["numerics"] == pinned["numerics"], "A version has risen. Run tests/release/pins.py."
    assert found["batches"] == pinned["batches"], RISE
    if case.startswith("size="):  # which is not trained
        return
    assert found["scoring"] == pinned["scoring"], "The scoring's version has risen. Run tests/release/pins.py."
    assert found["weights"] == pytest.approx(pinned["weights"], abs=1e-5), RISE
    for loss, expected, tolerance in zip(found["loss"], pinned["loss"], LOSS_TOLERANCES, strict=True):
        assert loss == pytest.approx(expected, abs=tolerance), RISE


@pytest.mark.parametrize("case", PINS["CASES"])
def test_an_option_computes_what_was_pinned(case, home):
    check(case, home)


@pytest.mark.parametrize(
    ("case", "target", "mutant"),
    [
        ("seed=1", "ablate.model.init.derive_seed", lambda *values: 5),
        ("model.dropout=0.1 attention.dropout=0.1", "ablate.training.loop.derive_seed", lambda *values: values[2]),
        ("seed=1", "ablate.data.batches.shuffled", lambda index, size, keys: index),
        ("optimizer=muon", "ablate.optim.optimizers._ITERATIONS", 4),
        ("schedule=cosine", "ablate.optim.schedules.Cosine.after_warmup", lambda self, done, span, _: 1 - done / span),
        ("activation=relu2", "ablate.model.activations._SquaredReLU.forward", lambda self, x: x.relu() ** 2.01),
    ],
)
def test_a_change_of_numerics_fails_a_pin(case, target, mutant, home, monkeypatch):
    monkeypatch.setattr(target, mutant)
    with pytest.raises(AssertionError, match="raise the part's version"):
        check(case, home)


@pytest.mark.parametrize("losses", [0, 6])
def test_a_pin_that_lacks_losses_fails(losses, home, monkeypatch):
    monkeypatch.setitem(PINNED["seed=1"], "loss", PINNED["seed=1"]["loss"][:losses])
    with pytest.raises(ValueError, match="shorter"):
        check("seed=1", home)


def test_a_pin_changes_only_with_a_version_and_its_hash_never():
    pinned = {"hash": "old", "numerics": {}, "loss": [1.0, 1.0], "scoring": 1}
    found = {"hash": "new", "numerics": {}, "loss": [2.0, 2.0], "scoring": 1}
    assert PINS["updated"](pinned, found) == pinned
    assert PINS["updated"](pinned, found | {"scoring": 2}) == pinned | {"loss": [1.0, 2.0], "scoring": 2}
    risen = PINS["updated"](pinned, {"hash": "new", "numerics": {"loss": 2}, "loss": [2.0]})
    assert risen == {"hash": "old", "numerics": {"loss": 2}, "loss": [2.0]}
