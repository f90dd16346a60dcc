"""On real runs."""

import json
import shlex

import numpy as np
import pytest
from support import job_for, metrics, only_run, record, run_folders, shell

from ablate.data.batches import training_batch

REAL_TEXT = ["size=micro", "train.device=cpu", "train.precision=fp32", "train.eval_every=null", "train.steps=60"]


@pytest.fixture
def diagnosed(ablate, out, tmp_path_factory):
    cache = f"data.cache_dir={tmp_path_factory.getbasetemp() / 'stdlib'}"

    def run(*overrides):
        before = set(run_folders(out))
        assert ablate(*REAL_TEXT, cache, f"output_dir={out}", *overrides).code == 0
        (folder,) = set(run_folders(out)) - before
        return folder, json.loads(ablate("diagnose", folder, "--json").out)

    return run


@pytest.mark.parametrize("variant", ["seed=1", "norm_placement=post seed=2", "preset=gemma2 seed=3"])
def test_a_healthy_run_raises_no_alarm(variant, diagnosed):
    assert diagnosed(*variant.split())[1]["finding"] == "nothing_unusual"


@pytest.mark.thorough
def test_a_high_rate_blows_up_the_attention_logits(diagnosed, ablate):
    (healthy, _), (folder, found) = diagnosed(), diagnosed("optimizer.lr=0.3")
    assert (found["finding"], found["signal"]) == ("attention_logits", "max_logit")
    assert metrics(folder)[found["step"] - 1][f"max_logit/layer_{found['layer']}"] > 100
    assert "+stability=[qk_norm]" in found["try"][0]
    assert "max_logit was" in ablate("diagnose", folder, "--against", healthy).out
    assert "nowhere" in ablate("diagnose", healthy, "--against", healthy).out
    assert (folder / "diagnosis.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_post_norm_with_no_warmup_ends_as_a_unigram_model(diagnosed):
    deep = ["model.n_layers=10", "train.steps=100", "train.checkpoint_every=10"]
    folder, found = diagnosed("norm_placement=post", "schedule.warmup=0", *deep)
    assert (found["finding"], found["layer"], found["step"] <= 10) == ("vanishing_gradient", 0, True)
    assert "no warmup" in found["meaning"]
    assert "schedule.warmup" in found["try"][0]
    assert [record(folder)[key] for key in ("status", "divergence", "val_loss")] == ["diverged", "unigram", None]
    assert metrics(folder)[-1]["val/loss"] == pytest.approx(record(folder)["unigram_loss"], rel=0.02)


def test_a_rate_too_low_to_have_learned_is_no_divergence(ablate, quick, out):
    ablate(*quick, "train.steps=100", "optimizer.lr=1e-6", "model.n_layers=1")
    assert record(only_run(out))["val_loss"] > record(only_run(out))["unigram_loss"]


def test_a_planted_batch_is_found_shown_and_skipped(diagnosed, ablate, corpus, out, tmp_path):
    tokens, path = np.frombuffer(corpus.read_bytes(), np.uint8).copy(), tmp_path / "tokens.npy"
    np.save(path, np.arange(len(tokens)))
    data = ["data=tokens", f"data.path={path}"]
    where = job_for(*REAL_TEXT, *data, f"data.vocab_size={len(tokens)}", f"output_dir={out}").corpus
    tokens[training_batch(where, 0, 45, 8, 32)[0]] = np.frombuffer(b"QZ#@" * 8, np.uint8)
    np.save(path, tokens)
    folder, found = diagnosed(*data, "train.checkpoint_every=20")
    assert (found["finding"], found["step"]) == ("bad_batch", 45)
    assert found["batch"] == ["QZ#@" * 8] * 8
    assert "QZ#@" in (folder / "batch.txt").read_text()
    assert "--step 40" in found["try"][0]
    assert ablate(*shlex.split(found["try"][0])[1:]).code == 0
    (fork,) = set(run_folders(out)) - {folder}
    assert "Nothing unusual" in ablate("diagnose", fork).out
    assert metrics(fork)[43]["train/loss"] == metrics(folder)[43]["train/loss"]


def test_a_lone_spike_on_an_ordinary_batch_is_not_blamed_on_the_data(diagnosed, ablate):
    folder, _ = diagnosed("seed=1")
    rows = metrics(folder)
    rows[39]["train/loss"] += 5
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "step 40: the loss jumped" in (said := ablate("diagnose", folder).out)
    assert "looks ordinary" in said
    assert "Unknown" in said


RISING_RATE = ["schedule=constant", "schedule.warmup=0.9", "train.grad_clip=null", "train.steps=120"]


@pytest.mark.thorough
def test_diagnose_fork_and_the_record_agree_on_the_first_sign(diagnosed, ablate):
    folder, found = diagnosed(*RISING_RATE, "optimizer.lr=5", "train.checkpoint_every=20")
    assert (found["finding"], record(folder)["first_sign_of_divergence"]) == ("attention_logits", found["step"])
    assert found["step"] < 20
    fork = json.loads(ablate("fork", folder, "optimizer.lr=0.01", "--json").out)
    assert (fork["parent"]["step"], found["healthy_step"], fork["status"]) == (0, 0, "finished")


@pytest.mark.thorough
def test_several_fixes_start_before_the_logits_moved(diagnosed, ablate, out):
    """The logits pass 100 long before they are high enough to count, and that checkpoint has to be there still."""
    folder, found = diagnosed(*RISING_RATE, "optimizer.lr=0.2", "train.checkpoint_every=5")
    probes = {row["step"]: row["probe/max_logit"] for row in metrics(folder) if "probe/max_logit" in row}
    last_clean = max(step for step in probes if step < min(step for step in probes if probes[step] > 100))
    assert found["healthy_step"] == last_clean > 0
    assert f"logits reached {max(probes.values()):,.0f}" in (folder / "train.log").read_text()

    result = shell("fork", "-m", folder, "optimizer.lr=0.01", "+stability=[],[qk_norm]", "--json")
    assert result.code == 0, result.text
    forks = json.loads(result.text[result.text.index("{") :])["forks"]
    assert [(fork["parent"]["step"], fork["finding"]) for fork in forks] == [
        (last_clean, "nothing_unusual"),
        (0, "nothing_unusual"),
    ]
    assert "so it starts from 0" in result.text
    assert (folder / "forks.png").read_bytes().startswith(b"\x89PNG")
    assert "nothing to fix" in ablate("fork", "-m", forks[1]["path"]).text
