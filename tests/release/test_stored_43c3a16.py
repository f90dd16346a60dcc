"""What release 43c3a16 stored opens, reports and goes on. make_stored.py wrote it."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import metrics, record, run_folders, shell

import ablate as library
from ablate.execute.run import run
from ablate.report.plots.curves import read_curves
from ablate.store.run import RunFolder
from ablate.store.sweep import SweepFolder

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


def in_this_process(executor, jobs):
    for job in jobs:
        run(job)
    return {}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("43c3a16"), tmp_path / "release"))
    monkeypatch.setattr("ablate.report.write.draw_all", lambda report, curves: {})
    monkeypatch.setattr("ablate.execute.executors.PoolExecutor.run", in_this_process)
    return Path("stored")


def named(label):
    (folder,) = Path("stored/runs").glob(f"{label}-*")
    return folder


def read(sweep, name):
    return json.loads(Path("stored/sweeps", sweep, name).read_text())


def results(stored):
    """Each run's loss as the release scored it, and when its weights were written."""
    found = {}
    for folder in map(RunFolder, run_folders(stored)):
        first = [scoring.loss for scoring in folder.record().scorings if scoring.version == 1]
        if first:
            found[folder.path.name] = first[0], folder.final_weights.stat().st_mtime_ns
    return found


def losses(stored):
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
def test_its_own_command_scores_and_judges_it_anew_in_its_folder_and_trains_nothing(sweep, ablate, stored):
    written = read(sweep, "report.json")
    (before,) = written["comparisons"]
    runs, old_losses = results(stored), losses(stored)
    assert "will be scored, and not trained again" in ablate(*COMMANDS[sweep], "--dry-run").text
    report = json.loads(ablate(*COMMANDS[sweep], "--json").out)
    (after,) = report["comparisons"]
    assert (report["name"], report["complete"], results(stored)) == (sweep, True, runs)
    assert losses(stored).keys() == old_losses.keys()
    assert all(runs[name][0] == loss for name, loss in old_losses.items() if loss)
    assert after["difference"] == pytest.approx(before["difference"], abs=0.1)
    for entry in read(sweep, "sweep.json")["runs"]:
        assert entry["outcome"]["loss"] == losses(stored)[entry["folder"]] != old_losses[entry["folder"]]
        assert entry["outcome"]["basis"]["scoring"] == "2"
    if sweep == "judged-final":  # which is made once
        assert read(sweep, "report.json") == written
    else:
        assert after["verdict"] == ("withheld" if sweep == "grid" else before["verdict"])
        assert read(sweep, "report.json")["answer"] == report["answer"]


def test_a_ladder_with_a_trunk_gets_the_report_that_it_lacks(ablate, stored):
    def check(report, loss_of):
        by_trial = {
            (run["rung"], run["arm"], run["seed"]): loss_of[run["folder"]]
            for run in read("trunk", "sweep.json")["runs"]
            if run["stage"] == "confirm"
        }
        assert (report["name"], report["complete"]) == ("trunk", True)
        assert (len(report["comparisons"]), len(report["scale"]["multipliers"])) == (2, 2)
        for effect in report["comparisons"]:
            rung = effect["rung"]
            paired = [by_trial[rung, "alibi", seed] - by_trial[rung, "rope", seed] for seed in (0, 1)]
            assert effect["differences"] == pytest.approx(paired)

    runs, old_losses = results(stored), losses(stored)
    # One of its runs has been scored again meanwhile. The report stays with one scoring.
    assert ablate("eval", named("alibi_at_train.steps-8_seed-0"), "--times=2").code == 0
    assert losses(stored) != old_losses
    report = json.loads(ablate("report", stored / "sweeps" / "trunk", "--json").out)
    check(report, old_losses)
    assert any(limit.startswith("An earlier ablate scored these runs") for limit in report["limits"])
    again = json.loads(ablate("sweep", "trunk.yaml", *SMALL, "data.val_fraction=0.2", "--json").out)
    check(again, losses(stored))
    assert results(stored) == runs
    hashes = [name.rpartition("-")[2] for name in losses(stored)]  # the new losses may lead tuning to another rate
    assert len(hashes) == len(set(hashes))


def test_a_half_done_sweep_reports_and_then_goes_on_in_its_folder(ablate, stored):
    done = results(stored)
    early = json.loads(ablate("report", stored / "sweeps" / "auto", "--json").out)
    (effect,) = early["comparisons"]
    assert (early["complete"], effect["verdict"], [seeds for seeds, _, _ in effect["looks"]]) == (
        False,
        "withheld",
        [2, 3],
    )

    result = shell("sweep", "auto.yaml", *SWEPT)
    assert (result.code, "Scoring 6 stored runs" in result.text) == (0, True), result.text
    assert (read("auto", "report.json")["complete"], results(stored)) == (True, done)
    assert {entry["outcome"]["basis"]["scoring"] for entry in read("auto", "sweep.json")["runs"]} == {"2"}


def test_a_sweep_that_is_interrupted_while_it_scores_keeps_its_runs_and_mixes_no_scorings(ablate, monkeypatch):
    def interrupted(executor, jobs):
        run(jobs[0])
        raise KeyboardInterrupt

    folders = {entry["folder"] for entry in read("auto", "sweep.json")["runs"]}
    monkeypatch.setattr("ablate.execute.executors.PoolExecutor.run", interrupted)
    assert ablate("sweep", "auto.yaml", *SWEPT).code == 130
    assert len(read("auto", "sweep.json")["runs"]) >= len(folders - {None}) - 1
    sweep = SweepFolder(Path("stored/sweeps/auto"))
    stored = sweep.record()
    stored.take_outcomes(sweep.runs(stored))
    assert [outcome.basis["scoring"] for outcome in stored.outcomes.values() if outcome] == ["2"]


def test_runs_of_two_scorings_are_not_compared(ablate):
    plain, experts = named("dyt"), named("experts")
    assert ablate("eval", experts, "--times=2").code == 0
    assert "scored by different versions" in " ".join(ablate("compare", plain, experts).text.split())


def test_a_read_only_run_is_evaluated_and_stays_as_it_is(ablate, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EROFS, "Read-only file system")

    before = record(named("experts"))
    kept = json.loads(ablate("eval", shutil.copytree(named("experts"), "stored/runs/copy"), "--json").out)
    monkeypatch.setattr("ablate.store.files.make_folder", lambda path: "stored" in path.parts and refuse(path))
    result = ablate("eval", named("experts"), "--json")
    assert json.loads(result.out)["val_loss"] == kept["val_loss"] != before["val_loss"]
    assert ("does not keep these figures" in result.text, record(named("experts"))) == (True, before)


def test_a_renamed_run_is_scored_in_a_copy_and_is_not_trained_again(ablate):
    mine = named("experts").rename(f"stored/runs/my-best-{record(named('experts'))['hash']}")
    before = record(mine), sorted(mine.rglob("*"))
    assert "Already finished" in ablate(*ONE_RUN, "ffn=moe").text
    assert (record(mine), sorted(mine.rglob("*"))) == before
    assert [scoring["version"] for scoring in record(named("experts"))["scorings"]] == [1, 2]
    assert "Measuring" not in ablate(*ONE_RUN, "ffn=moe").text


def test_a_run_without_its_weights_is_stale_and_keeps_its_figures(ablate):
    old = named("experts")
    before = record(old)
    RunFolder(old).final_weights.unlink()
    assert f"val loss {before['val_loss']:.4f}" in ablate(*ONE_RUN, "ffn=moe", "stale=reuse").text
    assert "its final weights are gone" in ablate(*ONE_RUN, "ffn=moe").text
    assert (record(old), len(list(Path("stored/runs").glob(f"*-{before['hash']}")))) == (before, 2)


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
    finished = RunFolder(named("shampoo")).record()
    assert [scoring.version for scoring in finished.scorings] == [2]
    curve = read_curves((RunFolder(named("shampoo")), finished), "val_loss").val_loss.values
    assert (np.isnan(curve).tolist(), curve[-1]) == ([True, True, False, False], pytest.approx(finished.val_loss))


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
