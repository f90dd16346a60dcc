"""What the real client logs: in its offline file, and to a loopback mock."""

import json
import os

import pytest
from support import (
    finish,
    metrics,
    only_run,
    read_offline_run,
    record,
    run_folders,
    shell,
    spawn,
    steps_logged,
    wait_for,
)


def logged(history, rows):
    return [{key: entry.get(key) for key in row} for entry, row in zip(history, rows, strict=True)]


@pytest.mark.thorough
def test_with_no_login_it_logs_offline_and_hints_once(quick, out, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    result = shell(*quick, "stability=[z_loss,qk_norm]", "norm=layernorm", "optimizer.lr=3e-3", stdin=-3)
    assert result.code == 0, result.text
    assert result.text.count("wandb login") == 1
    folder = only_run(out)
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    run = read_offline_run(path)
    assert logged(run.history, metrics(folder)) == metrics(folder)
    expected = {"norm": "layernorm", "stability": "z_loss+qk_norm", "stability_qk_norm": True, "size": "micro"}
    expected |= {"stability_attn_softcap": False, "optimizer_lr": 3e-3, "model_n_layers": 4, "seed": 0}
    assert {key: run.config[key] for key in expected} == expected
    assert run.config["resolved"]["stability"]["z_loss"] == {"weight": 1e-4}
    assert not [key for key in run.config if "." in key]
    assert {(m.glob_name, m.step_metric) for m in run.metrics} >= {("train/*", "step"), ("perf/*", "step")}
    assert (run.summary["final/val_loss"], run.summary["diverged"]) == (record(folder)["val_loss"], False)
    assert run.exit_code == 0


def test_a_multirun_online(quick, out, wandb_server):
    inherited = os.environ | {"WANDB_RUN_ID": "inherited"}
    result = shell("-m", *quick, "activation=relu,swiglu", "optimizer.lr=1e-3,1e12", env=inherited)
    assert result.code == 0, result.text
    (sweep,) = (out / "sweeps").iterdir()
    assert len(run_folders(out)) == 4
    for folder in run_folders(out):
        ours = record(folder)
        theirs = wandb_server.runs[ours["wandb_id"]]
        assert theirs.fields["groupName"] == sweep.name
        assert theirs.fields["displayName"].startswith(f"activation={theirs.config['activation']} optimizer.lr=")
        assert logged(theirs.history[:1], metrics(folder)[:1]) == metrics(folder)[:1]
        assert len(theirs.history) == ours["step"]
        assert theirs.summary["diverged"] == (theirs.config["optimizer_lr"] > 1)
        assert theirs.exit_code == 0
    summary = wandb_server.runs[json.loads((sweep / "wandb.json").read_text())["summary_id"]].summary
    assert ("is withheld" in summary["answer"], "ablate sweep activation=relu,swiglu" in summary["answer"]) == (
        True,
        True,
    )


def test_a_server_that_is_down_means_offline(quick, out, wandb_server):
    wandb_server.stop()
    result = shell(*quick, "wandb.mode=online", env=os.environ | {"WANDB_INIT_TIMEOUT": "1"})
    assert result.code == 0, result.text
    assert "Logging offline" in result.text
    (path,) = only_run(out).glob("wandb/offline-run-*/*.wandb")
    assert len(read_offline_run(path).history) == 8


@pytest.mark.thorough
def test_an_outage_in_the_middle_does_not_stop_training(quick, out, wandb_server):
    process = spawn(*quick, "train.steps=80", env=os.environ | {"WANDB_FINISH_TIMEOUT": "1"})
    wait_for(lambda: steps_logged(out) > 0)
    wandb_server.stop()
    assert finish(process, timeout=60).code == 0
    assert record(only_run(out))["status"] == "finished"


def test_disabled_leaves_nothing(ablate, quick, out, wandb_server):
    assert ablate(*quick, "wandb.mode=disabled").code == 0
    assert not wandb_server.runs
    assert not (only_run(out) / "wandb").exists()


@pytest.mark.thorough
def test_sync_survives_the_logs_of_killed_jobs(quick, out, wandb_server):
    assert shell("-m", *quick, "activation=relu,gelu", "wandb.mode=offline").code == 0
    killed = run_folders(out)[0] / "wandb" / "offline-run-20000101_000000-dead"
    killed.mkdir()
    (killed / "run-dead.wandb").write_bytes(b":W&B\xe1\xbe\x00")
    (torn,) = run_folders(out)[1].glob("wandb/offline-run-*/*.wandb")
    torn.write_bytes(torn.read_bytes()[:-5])
    assert not wandb_server.runs
    result = shell("sync", out, env=os.environ | {"WANDB_MODE": "offline"})  # which is about training
    assert (result.code, "Uploaded 2 runs and 1 sweep" in result.text) == (0, True), result.text
    for folder in run_folders(out):
        assert logged(wandb_server.runs[record(folder)["wandb_id"]].history, metrics(folder)) == metrics(folder)
    (summary,) = (run for run in wandb_server.runs.values() if run.fields.get("jobType") == "summary")
    (sweep,) = (out / "sweeps").iterdir()
    assert (summary.fields["groupName"], summary.fields["displayName"]) == (sweep.name, f"{sweep.name} summary")
    assert {"answer", "verdicts", "plots/loss"} <= set(summary.summary)
    assert len(wandb_server.views) == 1
    assert "Uploaded 0 runs" in shell("sync", out).text
