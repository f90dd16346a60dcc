"""What release 43c3a16 stored opens, reports and goes on. make_stored.py wrote it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import metrics, record, run_folders, shell

import ablate as library

SMALL = [
    *("size=micro", "model.d_model=8", "model.n_heads=2", "model.n_layers=1"),
    *("data=text", "data.path=corpus.txt", "data.val_bytes=1024", "train.device=cpu", "train.precision=fp32"),
    *("wandb.mode=disabled", "output_dir=stored"),
]
ONE_RUN = [*SMALL, "train.steps=8"]
SWEPT = [*ONE_RUN, "data.val_fraction=0.2"]
COMMANDS = {
    "judged": ["sweep", "judged.yaml", *SWEPT],
    "judged-final": ["sweep", "judged.yaml", *SWEPT, "--final"],
    "stress": ["sweep", "stress.yaml", *SWEPT],
    "grid": ["-m", "model.dropout=0,0.9", "optimizer.lr=1e-1", "seed=0,1", "wandb.group=grid", *SWEPT],
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("43c3a16"), tmp_path / "release"))
    monkeypatch.setattr("ablate.report.write.draw_all", lambda report, curves: {})
    return Path("stored")


def named(label):
    (folder,) = Path("stored/runs").glob(f"{label}-*")
    return folder


def read(sweep, name):
    return json.loads(Path("stored/sweeps", sweep, name).read_text())


def results(stored):
    return {folder.name: record(folder)["val_loss"] for folder in run_folders(stored)}


@pytest.mark.parametrize("sweep", COMMANDS)
def test_a_complete_report_is_shown_as_it_was_written(sweep, ablate, stored):
    written = read(sweep, "report.json")
    shown = json.loads(ablate("report", stored / "sweeps" / sweep, "--json").out)
    assert (shown["answer"], shown["limits"]) == (written["answer"], written["limits"])
    for effect, as_written in zip(shown["comparisons"], written["comparisons"], strict=True):
        assert as_written.items() <= effect.items()
    assert library.open_sweep(stored / "sweeps" / sweep).answer == written["answer"]
    assert read(sweep, "report.json") == written
    assert written["answer"].split()[0] in (stored / "sweeps" / sweep / "report.html").read_text()


@pytest.mark.parametrize("sweep", COMMANDS)
def test_its_own_command_judges_it_anew_in_its_folder_and_trains_nothing(sweep, ablate, stored):
    (before,) = read(sweep, "report.json")["comparisons"]
    runs = results(stored)
    report = json.loads(ablate(*COMMANDS[sweep], "--json").out)
    (after,) = report["comparisons"]
    assert (report["name"], report["complete"], results(stored)) == (sweep, True, runs)
    assert after["interval"] == pytest.approx(before["interval"])
    assert after["verdict"] == ("withheld" if sweep == "grid" else before["verdict"])
    assert read(sweep, "report.json")["answer"] == report["answer"]
    assert all(run["outcome"] for run in read(sweep, "sweep.json")["runs"])


def test_a_ladder_with_a_trunk_gets_the_report_that_it_lacks(ablate, stored):
    runs = results(stored)
    report = json.loads(ablate("report", stored / "sweeps" / "trunk", "--json").out)
    losses = {
        (run["rung"], run["arm"], run["seed"]): runs[run["folder"]]
        for run in read("trunk", "sweep.json")["runs"]
        if run["stage"] == "confirm"
    }
    assert (report["complete"], len(report["comparisons"]), len(report["scale"]["multipliers"])) == (True, 2, 2)
    for effect in report["comparisons"]:
        paired = [losses[effect["rung"], "alibi", seed] - losses[effect["rung"], "rope", seed] for seed in (0, 1)]
        assert effect["differences"] == pytest.approx(paired)
    again = json.loads(ablate("sweep", "trunk.yaml", *SMALL, "data.val_fraction=0.2", "--json").out)
    assert (again["name"], again["comparisons"], results(stored)) == ("trunk", report["comparisons"], runs)


def test_a_half_done_sweep_reports_and_then_goes_on_in_its_folder(ablate, stored):
    done = {name: loss for name, loss in results(stored).items() if loss is not None}
    early = json.loads(ablate("report", stored / "sweeps" / "auto", "--json").out)
    (effect,) = early["comparisons"]
    assert (early["complete"], effect["verdict"], [seeds for seeds, _, _ in effect["looks"]]) == (
        False,
        "withheld",
        [3],
    )

    result = shell("sweep", "auto.yaml", *SWEPT)
    assert (result.code, "Training 3 runs" in result.text) == (0, True), result.text
    report = read("auto", "report.json")
    assert (report["complete"], report["comparisons"][0]["looks"][0]) == (True, effect["looks"][0])
    assert done.items() <= results(stored).items()


def test_a_run_with_experts_is_found_and_opens(ablate):
    assert "Already finished" in ablate(*ONE_RUN, "ffn=moe").text
    fork = json.loads(ablate("fork", named("experts"), "--step=0", "--json").out)
    assert fork["val_loss"] == pytest.approx(record(named("experts"))["val_loss"], abs=1e-3)
    assert library.load(named("experts"))(torch.arange(8)[None]).isfinite().all()


def test_an_interrupted_plugin_optimizer_ends_where_the_releases_unbroken_run_did(ablate, no_plugins):
    result = ablate(*ONE_RUN, "--plugin", "shampoo.py", "optimizer=shampoo")
    assert ("resuming after step 5" in result.text, "stale" in result.text) == (True, False), result.text
    unbroken = [json.loads(line)["train/loss"] for line in Path("unbroken.jsonl").read_text().splitlines()]
    assert [row["train/loss"] for row in metrics(named("shampoo"))] == pytest.approx(unbroken, abs=1e-3)


def test_a_plugin_that_is_named_like_a_built_in_part_is_never_taken_for_it(ablate, no_plugins):
    refused = ablate("sample", named("dyt"))
    assert (refused.code, "uses norm=dyt from a plug-in" in refused.text) == (2, True)
    assert ablate("sample", named("dyt"), "--plugin", "dyt.py", "--tokens=2").code == 0
    assert "Already finished" in ablate(*ONE_RUN, "--plugin", "dyt.py", "norm=dyt").text


@pytest.mark.parametrize(
    "damage", [{"arms": ["relu"]}, {"arms": []}, {"runs": None}, {"design": None}, {"format": "2"}]
)
def test_an_earlier_format_that_is_damaged_is_named(damage, ablate, stored):
    path = stored / "sweeps" / "auto" / "sweep.json"
    path.write_text(json.dumps(read("auto", "sweep.json") | damage))
    result = ablate("report", path.parent)
    assert (result.code, f"{path} is damaged" in result.text) == (2, True), result.text
