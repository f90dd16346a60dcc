"""A real ladder over budgets: its trunks, its timing, its prediction and its report."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import curves, only_run, record, run_folders, shell

SWEEP = """
base: [model.d_model=16, model.n_layers=1, model.n_heads=2, train.probe_every=null]
arms: {base: [], relu: [activation=relu]}
ladder: {train.tokens_per_param: [0.25, 0.5, 1]}
predict: {large: [train.tokens_per_param=2]}
tune: none
match: none
seeds: 2
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, micro):
    home = tmp_path_factory.mktemp("ladder")
    (home / "budgets.yaml").write_text(SWEEP)
    result = shell("sweep", home / "budgets.yaml", *micro, f"output_dir={home}")
    assert result.code == 0, result.text
    return home


def test_a_branch_is_the_run_that_it_would_have_been_alone(home, ablate, out):
    branches = [folder for folder in run_folders(home) if record(folder)["trunk"]]
    assert len(branches) == 2 * 2 * 2
    branch = branches[0]
    steps = record(branch)["steps"]
    assert record(branch)["trunk"]["step"] == steps - round(0.2 * steps)
    assert ablate(*record(branch)["overrides"], f"output_dir={out}").code == 0
    alone = only_run(out)
    assert (record(alone)["hash"], record(alone)["trunk"]) == (record(branch)["hash"], None)
    assert curves(alone) == curves(branch)
    ours, theirs = (load_file(folder / "checkpoints" / "final.safetensors") for folder in (branch, alone))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert not list(home.glob("runs/*/checkpoints/step-*"))


def test_the_report_has_the_worth_in_flops_and_in_seconds(home):
    folder = home / "sweeps" / "budgets"
    report = json.loads((folder / "report.json").read_text())
    known = [own for own in report["scale"]["multipliers"] if own["per_flop"]]
    assert len(known) >= 3
    for own in known:
        assert own["per_second"]["value"] == pytest.approx(own["per_run"]["value"] / own["step_time"]["value"])
    assert "x the compute" in report["answer"]
    assert {"compute.png", "worth.png"} <= {path.name for path in folder.iterdir()}
    assert "<h2>Predictions</h2>" in (folder / "report.html").read_text()


def test_a_prediction_is_stored_before_its_rung_trains_and_then_kept(home, micro):
    stored = home / "sweeps" / "budgets" / "predictions.json"
    large = [folder for folder in run_folders(home) if "at_large" in folder.name]
    assert len(large) == 4
    assert stored.stat().st_mtime_ns <= min((folder / "config.yaml").stat().st_mtime_ns for folder in large)
    before = stored.read_text()
    assert all(own["is_blind"] for own in json.loads(before)["predictions"])
    again = shell("sweep", home / "budgets.yaml", *micro, f"output_dir={home}")
    assert (again.code, "Training" in again.text, stored.read_text()) == (0, False, before)
