"""What release fcb79f9 stored opens, resumes and reports. make_stored.py wrote it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import job_for, metrics, record, run_folders, shell, strict_json

import ablate as library
from ablate.store.run import RunFolder

SMALL = [
    *("size=micro", "model.d_model=8", "model.n_heads=2", "model.n_layers=1", "train.steps=8"),
    *("data=text", "data.path=corpus.txt", "data.val_bytes=1024", "train.device=cpu", "train.precision=fp32"),
    *("wandb.mode=disabled", "output_dir=stored"),
]
BPE = ["tokenizer=bpe", "tokenizer.vocab_size=280"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("fcb79f9"), tmp_path / "release"))
    return Path("stored")


def named(label):
    (folder,) = Path("stored/runs").glob(f"{label}-*")
    return folder


def test_a_finished_run_is_fresh_and_its_token_cache_is_used(ablate, stored):
    before, folders = record(named("finished")), run_folders(stored)
    result = ablate(*SMALL, *BPE, "seed=7")
    assert "Already finished" in result.text
    assert not any(word in result.text for word in ("is stale", "Tokenizing", "Training a vocabulary"))
    first, second = record(named("finished"))["scorings"]
    assert (first["loss"], first["bits_per_byte"]) == (before["val_loss"], before["val_bits_per_byte"])
    assert (second["loss"], run_folders(stored)) == (record(named("finished"))["val_loss"], folders)


def test_every_command_opens_a_finished_run(ablate, stored, tmp_path):
    run = named("finished")
    for command in (["eval", run, "--times=2"], ["sample", run], ["diagnose", run], ["export", run, tmp_path / "hf"]):
        assert (result := ablate(*command)).code == 0, result.text
    fork = json.loads(ablate("fork", run, "--step=0", "--json").out)
    assert fork["val_loss"] == pytest.approx(record(run)["val_loss"], abs=1e-3)
    assert library.load(run)(torch.arange(8)[None]).shape == (1, 8, 280)


def test_an_interrupted_run_ends_where_the_releases_unbroken_one_did(ablate):
    result = ablate(*SMALL, "seed=8", "model.dropout=0.1")
    assert ("resuming after step 5" in result.text, "stale" in result.text) == (True, False), result.text
    unbroken = [json.loads(line)["train/loss"] for line in Path("unbroken.jsonl").read_text().splitlines()]
    assert [row["train/loss"] for row in metrics(named("interrupted"))] == pytest.approx(unbroken, abs=1e-3)
    assert record(named("interrupted"))["earlier_numerics"] == []


def test_a_run_with_a_plugin_keeps_its_identity(ablate, no_plugins):
    assert "Already finished" in ablate(*SMALL, "--plugin", "mish.py", "activation=mish").text


def test_an_imported_model_gives_the_logits_of_its_source(ablate):
    logits = library.load("stored/models/llama")(torch.arange(8)[None])[0, -1, :8]
    assert logits.tolist() == pytest.approx(json.loads(Path("llama_logits.json").read_text()), abs=1e-4)
    assert ablate(*SMALL, "init_from=stored/models/llama").code == 0


def test_a_half_done_sweep_reports_and_is_then_planned_anew_with_the_runs_that_it_has(ablate, stored):
    assert "6 queued" in ablate("status", stored / "sweeps" / "factors").text
    early = json.loads(ablate("report", stored, "--json").out)
    assert (early["complete"], [arm["lr"] for arm in early["arms"]]) == (False, [0.36] * 4)
    assert early["arms"][3]["factors"] == {"norm_placement": "output", "stability": "qk_norm"}
    plan = json.loads(ablate("sweep", "factors.yaml", *SMALL, "--dry-run", "--json").out)
    assert (plan["name"].startswith("factors-"), plan["done"] >= 12, plan["stale"]) == (True, True, 0)
    done = {folder.name: record(folder) for folder in run_folders(stored) if record(folder)["status"] == "finished"}

    result = shell("sweep", "factors.yaml", *SMALL)
    assert (result.code, "Scoring 12 stored runs" in result.text) == (0, True), result.text
    findings = strict_json((stored / "sweeps" / plan["name"] / "report.json").read_text())
    assert (findings["complete"], len(findings["interactions"])) == (True, 1)
    assert all(record(stored / "runs" / name)["seconds"] == run["seconds"] for name, run in done.items())
    for arm, as_it_was in zip(findings["arms"], early["arms"], strict=True):
        assert [point["lr"] for point in arm["tuning"]["points"]] == [
            point["lr"] for point in as_it_was["tuning"]["points"]
        ]


def test_a_run_that_listed_no_parts_has_those_that_it_would_list_today():
    listed = RunFolder(named("interrupted")).record().numerics
    assert listed.keys() >= {part for part in job_for(*SMALL).numerics if not part.startswith("kernel=")}
    assert not {"activation=relu", "activation=mish"} & {*listed, *RunFolder(named("plugin")).record().numerics}
