"""Loss scaling, with real values on a CPU."""

import json

import pytest
import torch
from support import curves, metrics, only_run, record, run_folders, trainer_for

from ablate.training import loss_scale
from ablate.training.loss_scale import LossScale, step_unless

FP16 = ["train.precision=fp16", "model.n_layers=1", "train.batch_size=2"]


def test_the_scale_follows_torchs_own_scaler(monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_BEFORE_DOUBLING", 3)
    ours, theirs = LossScale(torch.device("cpu")), torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for overflows in torch.rand(60, generator=torch.Generator().manual_seed(0)) < 0.2:
        optimizer.zero_grad()
        theirs.scale(weight.sum() * (torch.inf if overflows else 1)).backward()
        ours.adapt(ours.skips(weight.grad.norm()))
        theirs.step(optimizer)
        theirs.update()
        assert ours.factor == theirs.get_scale()


def test_it_trains_as_fp32_does(quick):
    half, full = (list(trainer_for(*quick, *FP16, *more).steps(1)) for more in ([], ["train.precision=fp32"]))
    assert [row["train/skipped"] for row in half] == [0] * 8
    for key in ("train/loss", "train/grad_norm", "grad_norm/layer_0"):
        assert half[-1][key] == pytest.approx(full[-1][key], rel=0.01)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_skipped_step_leaves_the_weights_and_the_moments(optimizer, quick):
    trainer = trainer_for(*quick, *FP16, f"optimizer={optimizer}")

    def state():
        moments = [own for each in trainer.optimizers for held in each.state.values() for own in held.values()]
        return [tensor.clone() for tensor in [*trainer.model.parameters(), *moments]]

    steps = trainer.steps(1)
    next(steps)
    before = state()
    trainer.loss_scale.restore(2.0**60, 0)
    assert next(steps)["train/skipped"] == 1
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert trainer.loss_scale.factor == 2.0**59


def test_an_optimizer_that_cannot_skip_by_itself_is_not_called():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    for skipped in (1.0, 0.0):
        step_unless(torch.tensor(skipped), torch.optim.SGD([weight], 0.25))
    assert weight.item() == 0.75


def test_skipped_steps_are_no_divergence_and_a_fork_goes_on_exactly(ablate, quick, out, monkeypatch):
    monkeypatch.setattr(loss_scale, "_FIRST", 2.0**24)
    result = ablate(*quick, *FP16, "train.steps=12", "train.checkpoint_every=2", "train.keep_checkpoints=all")
    parent = only_run(out)
    assert (result.code, record(parent)["status"], record(parent)["first_sign_of_divergence"]) == (0, "finished", None)
    skipped = [row["train/skipped"] for row in metrics(parent)]
    assert skipped[:3] == [1, 1, 1]
    assert skipped[-1] == 0
    assert record(parent)["measures"]["layer_grad_norm"] > 0
    assert json.loads(ablate("diagnose", parent, "--json").out)["finding"] == "nothing_unusual"
    assert ablate("fork", parent, "--step=2").code == 0
    (fork,) = set(run_folders(out)) - {parent}
    assert curves(fork) == curves(parent)


def test_an_overflow_that_no_scale_mends_is_a_divergence(ablate, quick, out, monkeypatch):
    monkeypatch.setattr(loss_scale, "_FIRST", 4.0)
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda gradients, foreach: torch.tensor(torch.inf))
    assert ablate(*quick, *FP16).code == 0
    assert (record(only_run(out))["status"], record(only_run(out))["step"]) == ("diverged", 3)
