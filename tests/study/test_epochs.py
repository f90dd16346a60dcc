"""Repeated text gets no verdict, by any route, unless `data.max_epochs` allows it. The losses are planted."""

import json
import random
import re
import shlex

import pytest
from support import job_for, run_folders
from synthetic import bowl, draw_nothing, launch_with, noise

# With its separator the text has 20,480 bytes. 5% is held out, and a step of size=micro takes 8 x 32.
TEXT_BYTES = 20_479
STEPS_IN_AN_EPOCH = 76
ARMS = "norm_placement=pre,post"
GRID = ["-m", ARMS, "seed=0,1,2", "optimizer.lr=4e-3,8e-3,1.6e-2"]


def post_is_better(spec):
    return 2 + noise(spec) + bowl(spec) - 0.1 * (spec.norm_placement.kind == "post")


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr("ablate.study.pace.matrix_rate", lambda runtime, width: 1e11)


@pytest.fixture
def small(tmp_path, out):
    (tmp_path / "small.txt").write_text("".join(random.Random(0).choices("abcdefg ", k=TEXT_BYTES)))
    return ["size=micro", "data=text", f"data.path={tmp_path}/small.txt", "train.device=cpu", f"output_dir={out}"]


@pytest.fixture
def run(ablate, small, monkeypatch):
    draw_nothing(monkeypatch)

    def run(*arguments, shared=small):
        trained = launch_with(monkeypatch, post_is_better)
        result = ablate(*arguments, *shared, "--json")
        result.trained, result.report = trained, json.loads(result.out)
        return result

    return run


def steps(epochs):
    return f"train.steps={round(epochs * STEPS_IN_AN_EPOCH)}"


def verdict_of(result):
    (effect,) = result.report["comparisons"]
    return effect["verdict"], [reason["kind"] for reason in effect["why"]]


@pytest.mark.parametrize(
    ("design", "longest"),
    [
        ({"base": [steps(5)], "stress": True}, 5),
        ({"base": [steps(3)], "worth": True}, 6),
        ({"ladder": {str(n): [steps(n)] for n in (1, 2, 3)}, "predict": {"far": [steps(9)]}}, 9),
        ({"base": [steps(3)], "arms": {"a": [], "b": ["train.steps*=2"]}}, 6),
    ],
)
def test_a_sweep_past_the_limit_is_refused_and_what_it_says_to_type_works(design, longest, run, tmp_path, out):
    file = tmp_path / "sweep.yaml"
    file.write_text(json.dumps({"arms": {"a": [], "b": ["norm_placement=post"]}, "seeds": 2} | design))
    refused = run("sweep", file)
    assert (refused.code, refused.trained, list(out.glob("sweeps/*"))) == (2, [], [])
    assert f"would take {longest} epochs" in refused.text
    assert f"add data.max_epochs={longest}" in refused.text
    allowed = run("sweep", file, f"data.max_epochs={longest}", "--dry-run")
    assert allowed.report["epochs"] == pytest.approx(longest)


def test_a_sweep_without_a_file_runs_at_the_steps_that_its_refusal_names(run):
    refused = run("sweep", ARMS, steps(19))
    assert (refused.code, refused.trained) == (2, [])
    (most,) = map(int, re.findall(r"with train\.steps=(\d+)", refused.report["error"]["message"]))
    assert 4 * STEPS_IN_AN_EPOCH - 1 <= most <= 4 * STEPS_IN_AN_EPOCH
    assert run("sweep", ARMS, f"train.steps={most}", "seeds=2", "--dry-run").code == 0
    assert run("sweep", ARMS, f"train.steps={4 * STEPS_IN_AN_EPOCH + 1}", "--dry-run").code == 2


def test_a_multirun_and_compare_withhold_their_verdict_until_it_is_allowed(run, out):
    past = run(*GRID, steps(4.5))
    assert verdict_of(past) == ("withheld", ["repeated_data"])
    assert "takes no more than 4 epochs" in past.text
    assert "training took 4.5 epochs" in past.report["answer"]
    deciding = run(*shlex.split(past.report["deciding_command"])[1:], "--dry-run", shared=[])
    assert 3.9 < deciding.report["epochs"] <= 4

    (sweep,) = out.glob("sweeps/*")
    record = (sweep / "sweep.json").rename(out / "aside.json")
    unplanned = run("compare", *run_folders(out), shared=[])
    assert (unplanned.report["planned"], "training took 4.5 epochs" in unplanned.out) == (False, True)
    again = run(*shlex.split(unplanned.report["deciding_command"])[1:], "--dry-run", shared=[])
    assert again.report["epochs"] == deciding.report["epochs"]
    record.rename(sweep / "sweep.json")

    allowed = run(*GRID, steps(4.5), "data.max_epochs=5")
    assert (verdict_of(allowed)[0], allowed.trained) == ("better", [])


@pytest.mark.parametrize(
    ("overrides", "epochs"),
    [
        ([steps(9), "data.max_epochs=6"], 6),
        (["train.tokens_per_param=1"], 4),
        ([steps(9), "schedule.warmup=400"], 9),  # a shorter run would be all warmup
        ([f"{steps(2)},{5 * STEPS_IN_AN_EPOCH}"], 5),
    ],
)
def test_the_deciding_command_can_run(overrides, epochs, run):
    command = run("-m", ARMS, *overrides, "--dry-run").report["deciding_command"]
    deciding = run(*shlex.split(command)[1:], "seeds=2", "--dry-run", shared=[])
    assert deciding.code == 0, deciding.text
    assert deciding.report["epochs"] == pytest.approx(epochs, abs=0.02)


def test_every_plan_shows_its_epochs(run, ablate, small, out):
    for command in (["-m", ARMS], ["sweep", ARMS, "seeds=2"]):
        assert "Each run takes 0.5 epochs of data.path=" in ablate(*command, *small, steps(0.5), "--dry-run").text
        assert [arm["epochs"] for arm in run(*command, steps(0.5), "--dry-run").report["arms"]] == [0.5, 0.5]
    assert "Each run takes 0.5 epochs" in run("-m", ARMS, steps(0.5)).text
    task = ablate("-m", ARMS, "size=micro", "data=copy", "train.steps=99999", f"output_dir={out}", "--dry-run")
    assert "data=copy draws each batch afresh, so it has no epochs" in task.text


def test_the_limit_is_no_part_of_a_run(small, out):
    for overrides in (small, ["size=micro", "data=copy"]):
        usual, allowed = job_for(*overrides), job_for(*overrides, "data.max_epochs=50")
        assert (allowed.hash, allowed.label) == (usual.hash, usual.label)
    assert len(list(out.glob("cache/sources/*"))) == 1
