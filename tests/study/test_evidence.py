"""Stored evidence only grows, and a budget counts all the time that was spent."""

import json
import os
import shutil

import pytest
from support import run_folders
from synthetic import launch_with, noise

ARMS = "arms: {swiglu: [], relu: [activation=relu]}\ntune: none\n"


class Killed(BaseException):
    """Nothing catches it, as nothing catches SIGKILL."""


def a_close_call(spec):
    return 2 + noise(spec, 0.03)


@pytest.fixture
def sweep(ablate, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.report.write.draw_all", lambda report, curves: {})
    monkeypatch.setattr("ablate.study.driving.runs_at_once", lambda: 2)

    def run(*arguments, content=ARMS, loss=a_close_call):
        trained = launch_with(monkeypatch, loss)
        (tmp_path / "s.yaml").write_text(content)
        result = ablate("sweep", tmp_path / "s.yaml", *quick, *arguments, "--json")
        result.trained, result.report = trained, json.loads(result.out)
        return result

    return run


def stored(out, name="s"):
    return json.loads((out / "sweeps" / name / "sweep.json").read_text())


def outcomes(out):
    return {(run["arm"], run["seed"]): run["outcome"] for run in stored(out)["runs"] if run["outcome"]}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def dying_after(runs):
    left = iter(range(runs))

    def loss(spec):
        if next(left, None) is None:
            raise Killed
        return a_close_call(spec)

    return loss


@pytest.mark.parametrize("smaller", ["budget=6", "budget=0.001s"])
def test_a_smaller_budget_keeps_every_outcome_and_the_answer(smaller, sweep, out):
    first = sweep("seeds=auto", "budget=14").report
    before = outcomes(out)
    again = sweep("seeds=auto", smaller)
    assert (len(before), outcomes(out), again.trained) == (14, before, [])
    assert again.report["comparisons"] == first["comparisons"]


def test_a_repeat_that_is_killed_early_keeps_the_outcomes_that_it_had_not_reached(sweep, out):
    sweep("seeds=auto", "budget=14")
    before = outcomes(out)
    shutil.rmtree(out / "runs")
    with pytest.raises(Killed):
        sweep("seeds=auto", "budget=14", loss=dying_after(2))
    assert outcomes(out) == before


def test_a_sweep_never_goes_on_in_a_copy_or_among_the_users_files(sweep, ablate, out):
    sweep("seeds=auto", "budget=6")
    backups = [shutil.copytree(out / "sweeps/s", out / "sweeps" / name) for name in ("a backup", "s-backup")]
    for backup in backups:
        os.utime(backup / "sweep.json", (2e9, 2e9))
    before = list(map(files_of, backups))
    assert sweep("seeds=auto", "budget=10").report["name"] == "s"
    assert json.loads(ablate("report", out, "--json").out)["comparisons"][0]["seeds"] == 5
    assert list(map(files_of, backups)) == before

    (out / "sweeps/mine").mkdir()
    (out / "sweeps/mine/report.md").write_text("my notes")
    assert sweep("seeds=2", "wandb.group=mine").report["name"].startswith("mine-")
    assert files_of(out / "sweeps/mine") == {"report.md": b"my notes"}


def test_the_first_round_stops_at_a_budget_of_time(sweep):
    result = sweep("seeds=auto", "budget=0.001s")
    (effect,) = result.report["comparisons"]
    assert (result.code, len(result.trained), result.report["ending"], effect["verdict"]) == (
        0,
        2,
        "budget",
        "withheld",
    )
    assert "The next 4 runs would go past the budget" in result.text
    assert len(sweep("seeds=auto", "budget=1h", "max_seeds=3").trained) == 4


def test_the_time_of_a_killed_round_counts(sweep, out):
    with pytest.raises(Killed):
        sweep("seeds=auto", "budget=6", loss=dying_after(3))
    began = stored(out)["training_since"]
    # Two runs side by side for 100 s, and after a start of 5 s a third.
    for folder, (start, end) in zip(run_folders(out), [(1, 100), (1, 90), (105, 200)], strict=True):
        for name, seconds in (("config.yaml", start), ("metrics.jsonl", end), ("run.json", end)):
            os.utime(folder / name, (began + seconds, began + seconds))
    result = sweep("seeds=auto", "budget=4m")
    assert (result.trained, "With budget=7m or more" in result.text) == ([], True), result.text
    assert (stored(out)["seconds"], stored(out)["trained_runs"]) == (pytest.approx(200, abs=0.01), 3)


def test_places_past_the_limit_are_refused_before_they_are_listed(sweep, monkeypatch):
    monkeypatch.setattr("ablate.study.designs.Place", None)
    values = list(range(10, 1010))
    result = sweep(content=f"{ARMS}ladder: {{train.seq_len: {values}}}\nacross: {{position.theta: {values}}}")
    assert (result.code, "1,000,000 runs or more" in result.text) == (2, True), result.text


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        (ARMS + "question: In other words?", []),
        (ARMS, ["margin=0.5", "wandb.group=another"]),
        ("arms: {one: [activation=relu], other: []}\ntune: none", []),
    ],
)
def test_one_comparison_has_one_final_judgement(content, arguments, sweep, out):
    first = sweep("seeds=2", "--final").report
    before = files_of(out / "sweeps/s-final")
    again = sweep("seeds=2", "--final", *arguments, content=content)
    assert (again.trained, files_of(out / "sweeps/s-final")) == ([], before)
    assert abs(again.report["comparisons"][0]["difference"]) == abs(first["comparisons"][0]["difference"])


def test_an_arm_cannot_have_a_second_final_judgement_beside_a_new_one(sweep):
    sweep("seeds=2", "--final")
    result = sweep("seeds=2", "--final", content=ARMS.replace("]}", "], gelu: [activation=gelu]}"))
    assert (result.code, "relu has had its final judgement" in result.text, result.trained) == (2, True, [])
    assert len(sweep("seeds=2", "--final", content=ARMS.replace("relu", "gelu")).trained) == 4


def test_new_text_under_one_name_does_not_replace_a_final_judgement(sweep, out, tmp_path):
    arguments = ["seeds=2", f"val_sets.x={tmp_path / 'x.txt'}", "metric=val/x/loss", "--final", "--dry-run"]
    (tmp_path / "x.txt").write_text("One text to be scored on. " * 40)
    name = sweep(*arguments).report["name"]
    sweep(*arguments[:-1])
    assert sweep(*arguments).report["name"] == name
    (tmp_path / "x.txt").write_text("Another one, of that name. " * 40)
    assert sweep(*arguments).report["name"] != name


@pytest.mark.parametrize(
    ("name", "more", "words"),
    [
        ("text.txt", "", "on text that no earlier run was scored on"),
        ("moved.txt", "", "on text that no earlier run was scored on"),
        ("text.txt", "A new ending.\n" * 30, "may not be new, since earlier runs were scored on another version"),
        ("moved.txt", "A new ending.\n" * 30, "may not be new, since earlier runs were scored on other data"),
    ],
)
def test_a_final_judgement_claims_new_text_only_where_it_can_place_all_the_old(
    name, more, words, sweep, corpus, tmp_path
):
    text = corpus.read_text(encoding="utf-8")
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    sweep("seeds=2", f"data.path={tmp_path / 'text.txt'}")
    (tmp_path / name).write_text(text + more, encoding="utf-8")
    assert words in sweep("seeds=2", f"data.path={tmp_path / name}", "--final").report["answer"]
