"""What an output folder already holds changes how a sweep is judged."""

import json
import math

import pytest
from curves import cliff
from synthetic import bowl, launch_with, noise

from ablate.store.sweep import SweepFolder
from ablate.study.noise import usual_paired_sd

GAINS = {"relu": 0.0, "gelu": 0.2, "geglu": 0.2}


def planted(spec):
    return 2 + noise(spec) + bowl(spec) - GAINS.get(spec.activation.kind, 0)


@pytest.fixture
def ask(ablate, quick, monkeypatch):
    monkeypatch.setattr("ablate.report.write.draw_all", lambda report, curves: {})

    def run(*arguments, loss=planted):
        trained = launch_with(monkeypatch, loss)
        result = ablate(*arguments, *quick, "--json")
        assert result.code == 0, result.text
        return json.loads(result.out), trained

    return run


def test_a_second_idea_wins_only_on_fresh_seeds_and_the_first_keeps_its_verdict(ask):
    first, _ = ask("sweep", "activation=swiglu,gelu", "tune=none")
    second, trained = ask("sweep", "activation=swiglu,geglu", "tune=none")
    assert [
        (report["comparisons"][0]["verdict"], report["comparisons"][0]["fresh_seeds"]) for report in (first, second)
    ] == [
        ("better", 0),
        ("better", 3),
    ]
    fresh = [spec for spec in trained if spec.wandb.job_type == "repeat"]
    assert [spec.activation.kind for spec in fresh] == ["swiglu", "geglu"] * 3
    assert "it won again on 3 fresh seeds" in second["answer"]
    again, trained = ask("sweep", "activation=swiglu,gelu", "tune=none")
    assert (again["comparisons"], trained) == (first["comparisons"], [])

    grid, _ = ask("-m", "activation=swiglu,geglu", "optimizer.lr=4e-3,8e-3,1.6e-2", "seed=0,1,2,3")
    assert (grid["comparisons"][0]["verdict"], "fresh seeds" in grid["answer"]) == ("withheld", True)


def test_a_size_comes_from_the_seeds_that_another_sweep_trained(ask):
    ask("-m", "activation=swiglu,gelu", "seed=range(0,6)", "model.ffn_multiple=1")
    report, trained = ask("sweep", "activation=swiglu,gelu", "tune=none", "match=none", "model.ffn_multiple=1")
    (effect,) = report["comparisons"]
    assert (effect["verdict"], effect["seeds"], [look[0] for look in effect["looks"]], trained) == (
        "better",
        6,
        [3],
        [],
    )


def test_a_sweep_that_has_gone_further_is_not_cut_back(ask):
    def level(spec):
        return 2 + noise(spec, 0.03)

    asked = "sweep", "activation=swiglu,relu", "tune=none", "max_seeds=7"
    stopped, _ = ask(*asked, loss=level)
    further, _ = ask(*asked, "futility=0", loss=level)
    again, trained = ask(*asked, loss=level)
    assert (stopped["ending"], stopped["comparisons"][0]["seeds"], further["comparisons"][0]["seeds"]) == (
        "futile",
        5,
        7,
    )
    assert (again["comparisons"], trained) == (further["comparisons"], [])


def test_the_seeds_of_an_arm_that_has_moved_stay_on_record(ask, out):
    def falls_until_a_cliff(spec):
        octaves = math.log2(spec.optimizer.lr / 8e-3)
        return 2 + noise(spec) / 10 + (cliff(octaves - 0.8) if spec.activation.kind == "relu" else bowl(spec))

    report, _ = ask("sweep", "activation=swiglu,relu", "seeds=3", "optimizer.lr=8e-3", loss=falls_until_a_cliff)
    (folder,) = out.glob("sweeps/*")
    entries = [entry for entry in SweepFolder(folder).record().runs if (entry.arm, entry.stage) == ("relu", "confirm")]
    assert report["comparisons"][0]["verdict"] != "worse"
    assert [entry.lr for entry in entries if not entry.is_superseded] == [report["arms"][1]["lr"]] * 3
    assert (folder / "report.csv").read_text().count(",superseded,") == len(entries) - 3 > 0


@pytest.mark.parametrize(("arguments", "sd"), [([], 0.015), (["noise=0.002"], 0.002)])
def test_the_forecast_takes_the_noise_that_is_given(ask, arguments, sd):
    plan, _ = ask("sweep", "activation=swiglu,relu", "tune=none", "--dry-run", *arguments)
    assert plan["paired_sd"] == sd


def test_the_usual_noise_falls_with_the_size():
    assert [usual_paired_sd(params) for params in (1e4, 1e6, 85e6, 1e9)] == [0.015, 0.015, 0.0018, 0.0018]
    assert 0.0018 < usual_paired_sd(1e7) < 0.015
