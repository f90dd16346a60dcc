"""`ablate eval`, the synthetic tasks, sampling and the cost of decoding."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import job_for, only_run, record, run_folders, tokens

import ablate as library
from ablate.data.batches import training_batch
from ablate.data.tasks import IGNORE


def evaluate(ablate, folder, *flags):
    return json.loads(ablate("eval", folder, "--json", *flags).out)


def test_loss_by_position(ablate, quick, out):
    ablate(*quick, "pattern=sliding", "pattern.window=2", "train.steps=20", "train.precision=fp32")
    found = evaluate(ablate, run := only_run(out))
    assert found["x"] == list(range(8, 257, 8))
    # Four windows of 2 reach 4 tokens back and RoPE is relative, so only the first bucket can differ.
    assert np.ptp(found["y"][1:]) < 1e-4 < found["y"][0] - found["y"][1]
    assert record(run)["measures"]["long_context_loss"] == found["beyond"] == pytest.approx(found["y"][-1], abs=1e-4)
    validation, model, losses = job_for(*quick).corpus.validation, library.load(run), []
    for stretch in validation.stretches:  # of which there are 16, each after real text
        text = torch.tensor(validation.held_out.read(stretch.start - 8, stretch.stop).astype(int))
        each = F.cross_entropy(model(text[None, :-1])[0, 7:], text[8:], reduction="none")
        losses += each[stretch.pieces >= 0].tolist()
    assert found["beyond"] == pytest.approx(np.mean(losses), abs=1e-4)

    assert evaluate(ablate, run, "--rope=linear", "--times=2")["y"][1] != found["y"][1]
    assert set(json.loads((run / "eval.json").read_text())["curves"]) == {"none", "linear_2x"}


def test_a_context_is_refused_that_is_longer_than_the_held_out_text(ablate, quick, tmp_path):
    (tmp_path / "val.txt").write_text("Seven other words are all there is. " * 6)
    result = ablate(*quick, f"data.val_path={tmp_path}/val.txt", "measure=[long_context]")
    assert (result.code, "too few for a context of 256" in result.text) == (2, True)


def test_learned_positions_say_that_they_cannot_extrapolate(ablate, quick, out):
    ablate(*quick, "position=learned")
    assert "cannot extrapolate" in ablate("eval", run := only_run(out)).out
    assert (evaluate(ablate, run)["x"][-1], record(run)["measures"]["long_context_loss"]) == (32, None)
    assert "no RoPE to rescale" in ablate("eval", run, "--rope=yarn").text
    assert "cannot extrapolate" in ablate("sample", run, "--tokens=40").text
    assert ablate("sample", run, "--prompt=the cat").code == 0


def test_a_finished_run_is_measured_later_without_training_again(ablate, quick, out):
    ablate(*quick)
    assert "Already finished" in ablate(*quick, "measure=[long_context,decode]").text
    assert {"long_context_loss", "decode_tokens_per_s"} <= set(record(only_run(out))["measures"])


@pytest.mark.parametrize("distance", [8, 9, 17])
def test_an_answer_lies_at_its_distance(distance):
    for task in ("copy", "recall"):
        corpus = job_for("size=micro", f"data={task}", f"data.distance={distance}").corpus
        inputs, targets = training_batch(corpus, 0, 1, 200, 32)
        gaps = []
        for row, wanted in zip(inputs, targets, strict=True):
            for at in np.flatnonzero(wanted != IGNORE):
                source = at - distance if task == "copy" else np.flatnonzero(row == row[at])[0] + 1
                assert row[source] == wanted[at]
                gaps.append(at - source)
        assert (min(gaps), len(gaps)) == (distance, 200 * (8 if task == "copy" else 4))
        assert not np.array_equal(inputs, training_batch(corpus, 1, 1, 200, 32)[0])


@pytest.mark.thorough
def test_windows_fail_beyond_their_reach_and_one_global_layer_repairs_it(ablate, out):
    """Four windows of 4 reach 12 tokens back."""
    task = ["size=micro", "data=copy", "data.distance=13", "pattern.window=4", "train.batch_size=16", "train.steps=150"]
    accuracy = {}
    for pattern in ("sliding", "local_global"):
        before = set(run_folders(out))
        ablate(
            *task,
            f"pattern={pattern}",
            "optimizer.lr=4e-3",
            "train.device=cpu",
            "train.precision=fp32",
            f"output_dir={out}",
        )
        (folder,) = set(run_folders(out)) - before
        accuracy[pattern] = record(folder)["measures"]["accuracy"]
    assert accuracy["sliding"] == pytest.approx(1 / 16, abs=0.04)
    assert accuracy["local_global"] > 0.9
    found = evaluate(ablate, folder, "--times=2")
    assert found["y"][found["x"].index(13)] > 0.9


def test_sampling(ablate, quick, out):
    ablate(*quick, "train.steps=40", "preset=gemma2")
    run, sequence = only_run(out), list(b"my na")
    model = library.load(run)
    for _ in range(40):
        sequence.append(int(model(torch.tensor([sequence]))[0, -1].argmax()))
    greedy = json.loads(ablate("sample", run, "--prompt=my na", "--temperature=0", "--tokens=40", "--json").out)
    assert greedy["tokens"] == sequence[5:]
    drawn = [ablate("sample", run, "--temperature=2", f"--seed={seed}").out for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert ablate("sample", run, "--prompt=my na", "--tokens=40", "--top-k=1").out == f"my na{greedy['text']}\n"


def test_measured_cache_bytes_are_what_describe_predicts(ablate):
    result = json.loads(
        ablate("bench", "--decode", "size=micro", "train.precision=bf16", "--batches=3", "--contexts=32", "--json").out
    )
    rows = {row["variant"]: row for row in result["rows"]}
    for variant, row in rows.items():
        described = json.loads(ablate("describe", "size=micro", variant, "--json").out)
        assert row["cache_bytes"] == row["predicted_cache_bytes"] == 3 * 32 * described["kv_bytes_per_token"]
    expected = {"attention=mha": 2 * 64 * 32, "attention=mqa": 2 * 16 * 32, "attention=mla": (16 + 8) * 32}
    for variant, per_layer in (expected | {"pattern=sliding": 2 * 64 * 8}).items():
        assert rows[variant]["cache_bytes"] == 3 * 4 * 2 * per_layer
    weights, cache = 12 * 4 * 64**2 + 256 * 64, 4 * 2 * 64 * 32
    assert rows["attention=mha"]["flops_per_byte"] == pytest.approx(
        3 * (weights + cache) / (weights + 3 * cache), rel=0.01
    )


def test_a_window_keeps_only_itself_however_long_decoding_goes_on():
    decoder = library.Decoder(library.build_model(["size=micro", "pattern=sliding"]).eval(), capacity=10**9)
    decoder.feed(tokens(length=3))
    decoder.feed(tokens(length=40))
    assert decoder.cache.size() == 2 * 4 * 2 * 64 * 8 * 4
