"""`ablate sync` brings the server level with metrics.jsonl."""

import json
import os
import shutil
import sys

import pytest
from support import metrics, only_run, patched, record, run_folders, shell

from ablate.tracking.connection import Held

KILL_AT_STEP_15 = """
import os, psutil
from ablate.training.progress import ProgressView
def show(self, row):
    if row["step"] == 15:
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os._exit(9)
ProgressView.show = show
"""


def losses_on(server, folder):
    """A list, so that a step that is there twice shows."""
    history = server.runs[record(folder)["wandb_id"]].history
    return sorted((row["step"], row["train/loss"]) for row in history if "step" in row)


def losses_in(folder):
    return [(row["step"], row["train/loss"]) for row in metrics(folder)]


def summary_of(out):
    (path,) = out.glob("sweeps/*/wandb.json")
    return json.loads(path.read_text())


def sync_by_hand(folder):
    return shell("sync", "--yes", *folder.glob("wandb/offline-run-*"), command=[sys.executable, "-m", "wandb"])


def sync(out, *flags, **variables):
    result = shell("sync", out, "--json", *flags, env=os.environ | variables)
    return result.code, json.JSONDecoder().raw_decode(result.text[result.text.index("{") :])[0], result.text


@pytest.mark.thorough
def test_a_resume_sends_what_a_kill_lost_and_sync_fills_any_gap(quick, out, wandb_server):
    overrides = [*quick, "train.steps=20", "train.checkpoint_every=10"]
    assert shell(*overrides, command=patched(KILL_AT_STEP_15)).code == 9
    assert shell(*overrides).code == 0
    folder = only_run(out)
    assert losses_on(wandb_server, folder) == losses_in(folder)

    (run,) = wandb_server.runs.values()
    run.history = [row for row in run.history if row["step"] > 10]
    code, result, text = sync(out)
    assert (code, result["steps_added"]) == (0, {str(folder): 10}), text
    assert losses_on(wandb_server, folder) == losses_in(folder)
    rows = len(run.history)
    assert sync(out)[1]["already_uploaded"] == [str(folder)]
    assert len(run.history) == rows


@pytest.mark.thorough
def test_what_was_trained_with_wandb_off_goes_up_only_when_asked(quick, out, wandb_server):
    assert shell("-m", *quick, "seed=0,1", "wandb.mode=disabled").code == 0
    assert "--include-disabled" in shell("sync", out).text
    assert not wandb_server.runs
    code, result, text = sync(out, "--include-disabled")
    assert (code, len(result["uploaded"]), len(wandb_server.views)) == (0, 3, 1), text
    for folder in run_folders(out):
        assert losses_on(wandb_server, folder) == losses_in(folder)
        theirs = wandb_server.runs[record(folder)["wandb_id"]]
        assert (theirs.config["size"], theirs.summary["final/val_loss"]) == ("micro", record(folder)["val_loss"])


@pytest.mark.thorough
def test_a_deleted_run_is_named_and_holds_up_no_other(quick, out, wandb_server):
    assert shell("-m", *quick, "seed=0,1", "wandb.mode=offline").code == 0
    gone, kept = run_folders(out)
    wandb_server.delete(record(gone)["wandb_id"])
    code, result, text = sync(out, WANDB_ENTITY="lab", WANDB_INIT_TIMEOUT="5")
    assert (code, result["deleted"], result["failed"], "--include-deleted" in text) == (1, [str(gone)], [], True), text
    assert losses_on(wandb_server, kept) == losses_in(kept)
    assert {run.fields["entity"] for run in wandb_server.runs.values()} == {"lab"}

    wandb_server.delete(record(kept)["wandb_id"])
    wandb_server.delete(summary_of(out)["summary_id"])
    code, result, text = sync(out, "--include-deleted", WANDB_INIT_TIMEOUT="5")
    assert (code, result["deleted"]) == (0, []), text
    for folder in (gone, kept):
        assert losses_on(wandb_server, folder) == losses_in(folder)
    assert "verdicts" in wandb_server.runs[summary_of(out)["summary_id"]].summary
    (view,) = wandb_server.views.values()
    assert record(gone)["wandb_id"] in view["spec"]


@pytest.mark.thorough
def test_a_server_that_does_not_answer_ends_the_sync(quick, out, wandb_server):
    assert shell(*quick, "wandb.mode=offline").code == 0
    wandb_server.stop()
    code, result, text = sync(out, WANDB_INIT_TIMEOUT="1")
    assert (code, result["failed"], result["uploaded"]) == (1, [str(only_run(out))], []), text


@pytest.mark.parametrize("status", [429, 400])
@pytest.mark.thorough
def test_rows_that_the_server_refuses_are_not_called_uploaded(status, quick, out, wandb_server):
    assert shell(*quick, "wandb.mode=offline").code == 0
    folder = only_run(out)
    wandb_server.refusal = status
    code, result, text = sync(out, WANDB_FINISH_TIMEOUT="2")
    assert (code, result["failed"], result["uploaded"], result["steps_added"]) == (1, [str(folder)], [], {}), text

    wandb_server.refusal = None
    shutil.rmtree(folder / "wandb")  # the rest of the folder is all that it takes
    code, result, text = sync(out)
    assert (code, result["uploaded"]) == (0, [str(folder)]), text
    assert losses_on(wandb_server, folder) == losses_in(folder)


@pytest.mark.thorough
@pytest.mark.parametrize("modes", [("offline", "offline"), ("offline", "online"), ("online", "offline")], ids="-".join)
def test_a_killed_run_has_each_step_once_in_whichever_modes_it_ran(modes, quick, out, wandb_server):
    overrides = [*quick, "train.steps=20", "train.checkpoint_every=10"]
    assert shell(*overrides, f"wandb.mode={modes[0]}", command=patched(KILL_AT_STEP_15)).code == 9
    assert shell(*overrides, f"wandb.mode={modes[1]}").code == 0
    folder = only_run(out)
    assert sync(out)[0] == 0
    assert losses_on(wandb_server, folder) == losses_in(folder)
    assert sync_by_hand(folder).code == 0
    assert losses_on(wandb_server, folder) == losses_in(folder)


@pytest.mark.thorough
def test_a_killed_run_goes_up_as_interrupted_and_its_resume_repeats_no_step(quick, out, wandb_server):
    overrides = [*quick, "train.steps=20", "train.checkpoint_every=10"]
    assert shell(*overrides, "wandb.mode=offline", command=patched(KILL_AT_STEP_15)).code == 9
    folder = only_run(out)
    assert sync(out)[1]["uploaded"] == [str(folder)]
    (run,) = wandb_server.runs.values()
    assert (run.summary["status"], run.exit_code, len(run.history) > 10) == ("interrupted", 1, True)
    assert shell(*overrides).code == 0
    assert losses_on(wandb_server, folder) == losses_in(folder)
    assert sync(out)[1]["already_uploaded"] == [str(folder)]


@pytest.mark.thorough
def test_after_a_sync_by_hand_only_what_was_measured_since_goes_up(quick, out, wandb_server):
    assert shell(*quick, "wandb.mode=offline").code == 0
    folder = only_run(out)
    assert sync_by_hand(folder).code == 0
    wandb_server.lists = lambda row: row.get("step", 0) % 2 == 0  # as it does of a very long run
    assert sync(out)[1]["already_uploaded"] == [str(folder)]

    assert shell("eval", folder, env=os.environ | {"WANDB_MODE": "offline"}).code == 0
    assert sync(out)[1]["uploaded"] == [str(folder)]
    assert sync(out)[1]["already_uploaded"] == [str(folder)]
    (curve,) = json.loads((folder / "eval.json").read_text())["curves"].values()
    (run,) = wandb_server.runs.values()
    assert [row["eval/position"] for row in run.history if "eval/position" in row] == curve["x"]
    assert losses_on(wandb_server, folder) == losses_in(folder)


@pytest.mark.parametrize(
    ("listed", "curve_rows", "rows", "steps"),
    [
        ([1, 2], 0, 4, {1, 2, 3, 4}),  # the list lags
        ([2, 4], 0, 5, {1, 2, 3, 4, 5}),  # it is a sample
        ([1, 2, 2, 3], 0, 4, {1, 2, 3}),
        ([3, 4], 5, 7, {3, 4}),
    ],
)
def test_the_steps_that_a_server_has(listed, curve_rows, rows, steps):
    assert Held(True, listed, curve_rows, rows).steps == steps


@pytest.mark.thorough
def test_a_run_with_no_step_is_skipped(quick, out, wandb_server):
    assert shell(*quick, "wandb.mode=disabled").code == 0
    (only_run(out) / "metrics.jsonl").write_text("")
    code, result, text = sync(out, "--include-disabled")
    assert (code, result["empty"], wandb_server.runs) == (0, [str(only_run(out))], {}), text
