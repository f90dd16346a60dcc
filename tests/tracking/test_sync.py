"""`ablate sync` brings the server level with metrics.jsonl."""

import json
import os

import pytest
from support import metrics, only_run, patched, record, run_folders, shell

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
    return {row["step"]: row["train/loss"] for row in server.runs[record(folder)["wandb_id"]].history}


def losses_in(folder):
    return {row["step"]: row["train/loss"] for row in metrics(folder)}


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
    code, result, text = sync(out, WANDB_ENTITY="lab")
    assert (code, result["deleted"], result["failed"], "--include-deleted" in text) == (1, [str(gone)], [], True), text
    assert losses_on(wandb_server, kept) == losses_in(kept)
    assert {run.fields["entity"] for run in wandb_server.runs.values()} == {"lab"}

    wandb_server.delete(record(kept)["wandb_id"])  # this one has no offline log left to send
    code, result, text = sync(out, "--include-deleted", WANDB_INIT_TIMEOUT="3")
    assert (code, result["deleted"]) == (0, []), text
    for folder in (gone, kept):
        assert losses_on(wandb_server, folder) == losses_in(folder)


def test_a_server_that_does_not_answer_ends_the_sync(quick, out, wandb_server):
    assert shell(*quick, "wandb.mode=offline").code == 0
    wandb_server.stop()
    code, result, text = sync(out, WANDB_FINISH_TIMEOUT="1")
    assert (code, result["failed"], "got nowhere" in text) == (1, [str(only_run(out))], True), text
