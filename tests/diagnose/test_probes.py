import math

import numpy as np
import pytest
import torch
from support import curves, metrics, only_run, record, run_folders, trainer_for

from ablate.data.batches import training_batch
from ablate.store.measures import spike_score, spike_window


@pytest.mark.parametrize("variant", ["model.dropout=0.1 attention.dropout=0.1", "preset=qwen3_5"])
def test_probing_changes_no_bit(variant, quick):
    trainers = [trainer_for(*quick, *variant.split(), f"train.probe_every={every}") for every in ("null", 1)]
    plain, probed = (list(trainer.steps(1)) for trainer in trainers)
    assert [row["train/loss"] for row in plain] == [row["train/loss"] for row in probed]
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), atol=0, rtol=0)
    assert "probe/log_z" in probed[4]
    assert "probe/log_z" not in plain[0]


def test_the_signals_are_what_transformers_model_shows(quick, tmp_path):
    from transformers import AutoModelForCausalLM

    from ablate.hf.exporting import ExportedTokens, export

    trainer = trainer_for(*quick, "preset=mistral", "train.grad_clip=0.1", "train.precision=fp32")
    export(trainer.model, ExportedTokens(None, None, 256, is_trained_here=True), tmp_path / "hf")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager")
    before = [it.detach().clone() for it in trainer.model.blocks[2].parameters() if it.ndim == 2]
    row = next(trainer.steps(1))
    seen = theirs(trainer.probe._tokens, output_attentions=True, output_hidden_states=True)
    assert row["probe/log_z"] == pytest.approx(seen.logits.logsumexp(-1).mean().item(), rel=1e-5)
    assert row["residual_rms/layer_2"] == pytest.approx(seen.hidden_states[3].square().mean().sqrt().item(), rel=1e-5)
    entropy = torch.special.entr(seen.attentions[2]).sum(-1).mean().item()
    assert row["attention_entropy/layer_2"] == pytest.approx(entropy, rel=1e-5)

    inputs, targets = map(torch.tensor, training_batch(trainer.corpus, 0, 1, 8, 32))
    torch.nn.functional.cross_entropy(theirs(inputs).logits.flatten(0, 1), targets.flatten()).backward()
    gradient = torch.cat([it.grad.flatten() for it in theirs.model.layers[2].parameters()])
    assert row["grad_norm/layer_2"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    after = [it.detach() for it in trainer.model.blocks[2].parameters() if it.ndim == 2]
    old, new = (torch.cat([it.flatten() for it in weights]) for weights in (before, after))
    assert row["update_ratio/layer_2"] == pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-4)


def test_the_largest_logit_is_taken_before_the_cap_and_only_over_visible_keys(quick):
    caps = ["stability=[attn_softcap,logit_softcap]", "stability.attn_softcap.cap=1", "stability.logit_softcap.cap=1"]
    trainer = trainer_for(*quick, *caps, "position=none", "pattern=sliding", "pattern.window=1", "train.precision=fp32")
    model = trainer.model
    with torch.no_grad():
        x = model.blocks[0].mixer_input(model.embedding(trainer.probe._tokens))
        own = (model.blocks[0].mixer.q(x) * model.blocks[0].mixer.k(x)).view(-1, 16).sum(-1) / 4
    row = next(trainer.steps(1))
    assert row["max_logit/layer_0"] == pytest.approx(own.max().item(), rel=1e-5)
    assert row["attention_entropy/layer_0"] == pytest.approx(0, abs=1e-6)
    # At init both kinds of logit are about N(0, 1), and this is the chance of one beyond a half.
    for key in ("probe/attn_cap_active", "probe/logit_cap_active"):
        assert row[key] == pytest.approx(math.erfc(0.5 / math.sqrt(2)), abs=0.08)


def test_the_clip_rate_counts_every_step(ablate, quick, out):
    ablate(*quick, "train.steps=20", "train.grad_clip=1.5")
    rows = metrics(only_run(out))
    clipped = [row["train/grad_norm"] > 1.5 for row in rows]
    assert [row["step"] for row in rows if "probe/clip_rate" in row] == [1, 2, 4, 8, 10, 20]
    assert rows[19]["probe/clip_rate"] == np.mean(clipped[10:])
    assert 0 < record(only_run(out))["measures"]["clip_rate"] == np.mean(clipped) < 1


def test_the_spike_score_is_olmo_2s():
    values = np.tile([1.0, -1.0], 1500)  # each window has a mean of 0 and an SD of 1
    values[[500, 1600, 2800]] = 100, 7.01, -7.01  # the first has no window before it
    assert spike_score(values, 1000) == pytest.approx(100 * 2 / 2000)
    values[2800] = -6.99
    assert spike_score(values, 1000) == pytest.approx(100 * 1 / 2000)
    assert spike_score(np.ones(300), 100) == 0
    assert [spike_window(steps) for steps in (199, 200, 1999, 2000)] == [None, 100, 100, 1000]


def test_a_fork_replays_a_failure_and_an_override_changes_it(ablate, quick, out):
    failing = ["train.steps=40", "schedule=constant", "schedule.warmup=40", "optimizer.lr=3e3", "model.dropout=0.1"]
    ablate(*quick, *failing, "optimizer.weight_decay=1", "train.checkpoint_every=1", "preset=olmo2")
    parent = only_run(out)
    assert record(parent)["status"] == "diverged"

    def fork(*arguments):
        before = set(run_folders(out))
        assert (result := ablate("fork", parent, *arguments)).code == 0, result.text
        (made,) = set(run_folders(out)) - before
        return made

    replay = fork()
    step = record(replay)["parent"]["step"]
    assert record(replay)["parent"]["folder"] == parent.name
    assert step == record(parent)["first_sign_of_divergence"] - 1 > 0
    assert curves(replay) == curves(parent)
    assert "Already diverged" in ablate("fork", parent).text
    lower = fork("--step", step, "optimizer.lr=1e-4", "+stability=[logit_softcap]", "train.precision=fp32")
    assert record(lower)["status"] == "finished"
    assert curves(lower)[:step] == curves(parent)[:step]
    assert len({record(it)["hash"] for it in (parent, replay, lower, fork("--step", 0))}) == 4
    for arguments, cause in [
        (["--step", 39], "A fork can start at: 0, "),
        (["norm=layernorm"], "change the parameters"),
        (["optimizer=muon"], "holds the state of optimizer=adamw"),
        (["size=tiny"], "no effect on a fork"),
        (["train.skip_batches=[1]"], "already behind the checkpoint"),
    ]:
        assert cause in ablate("fork", parent, *arguments).text
