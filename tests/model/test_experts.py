"""Experts against a loop over the tokens, and their losses against the formulas."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from support import job_for, metrics, only_run, record, tokens, trainer_for

import ablate as library
from ablate.config.overrides import as_overrides
from ablate.model.cost import cost
from ablate.model.experts.grouping import Padded, Ragged
from ablate.model.parameters import Stack
from ablate.optim.optimizers import MuonOptimizer
from ablate.study.matching import match
from ablate.training.loss import Loss

NO_FRAME = library.Frame(torch.arange(32), None)


def build(*overrides):
    return library.build_model(["size=micro", "ffn=moe", *overrides])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("grouping", "as_compiled"), [(Ragged, False), (Ragged, True), (Padded, False)])
def test_a_grouping_drops_no_token_however_uneven_the_loads(grouping, as_compiled, seed, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: as_compiled)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    experts, count = rng.randint(2, 9), rng.randint(1, 50)
    scores = torch.randn(count, experts) + rng.choice([0, 9]) * torch.randn(experts)
    chosen = scores.topk(rng.randint(1, experts)).indices
    stack, x = Stack(experts, 7, 5, bias=True), torch.randn(count, 7, requires_grad=True)
    trained = [x, torch.nn.init.normal_(stack.weight), torch.nn.init.normal_(stack.bias)]
    groups = grouping(chosen, chosen.flatten().bincount(minlength=experts))
    found = stack(x[groups.sources_R], groups)[groups.places_NK]
    expected = torch.einsum("nkoi,ni->nko", stack.weight[chosen], x) + stack.bias[chosen]
    results = [[it, *torch.autograd.grad(it.sin().sum(), trained)] for it in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("active", [1, 3])
@torch.no_grad()
def test_each_token_gets_the_weighted_sum_of_its_best_experts(active):
    ffn, x = build(f"ffn.active={active}", "activation=relu").blocks[0].ffn, torch.randn(1, 32, 64)
    for token, found in zip(x[0], ffn(x, NO_FRAME)[0], strict=True):
        weights, best = (ffn.router.project.weight @ token).softmax(0).topk(active)
        weights = weights if active == 1 else weights / weights.sum()
        outputs = [ffn.experts.down.weight[n] @ (ffn.experts.up.weight[n] @ token).relu() for n in best]
        torch.testing.assert_close(found, weights @ torch.stack(outputs), atol=1e-5, rtol=0)


def test_the_losses_and_metrics_are_the_published_formulas():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model, logits = build("model.n_layers=1", "ffn.balance=0.3", "ffn.z_loss=0.02"), []
    router = model.blocks[0].ffn.router
    router.register_forward_pre_hook(lambda _, inputs: logits.append(F.linear(inputs[0], router.project.weight)))
    objective, nats = (loss := Loss(model))(tokens(), tokens(seed=1))
    balance = load_balancing_loss_func(tuple(logits), 8, 2) / 2  # theirs is 2 where the loads are even
    expected = 0.3 * balance + 0.02 * logits[0].logsumexp(-1).square().mean()
    assert (objective - nats).item() / 64 == pytest.approx(expected.item(), rel=1e-4)
    loads = logits[0].topk(2).indices.flatten().bincount() / 16
    entropy = torch.distributions.Categorical(logits=logits[0]).entropy().mean()
    assert loss.reported["part/max_expert_load/layer_0"].item() / 64 == pytest.approx(loads.max().item())
    assert loss.reported["part/router_entropy/layer_0"].item() / 64 == pytest.approx(entropy.item(), rel=1e-5)


def test_the_bias_moves_against_the_load_and_only_between_steps():
    model, chosen = build("model.n_layers=1", "ffn.bias_rate=0.01"), []
    router = model.blocks[0].ffn.router
    router.register_forward_hook(lambda _, inputs, outputs: chosen.append(outputs[0]))
    (loss := Loss(model))(tokens(), tokens(seed=1))
    assert not router.choice_bias.any()
    loss.reports.after_step()
    torch.testing.assert_close(router.choice_bias, 0.01 * (16 - chosen[0].flatten().bincount(minlength=8)).sign())


@pytest.mark.parametrize("more", ["", "model.loops=2 train.activation_checkpointing=true"])
def test_the_micro_batch_changes_nothing(more, quick):
    chosen = [*quick, "ffn=moe", "ffn.balance=1", "ffn.z_loss=0.1", "ffn.bias_rate=0.01", "train.steps=3"]
    chosen.append("train.precision=fp32")
    whole = list(trainer_for(*chosen, *more.split()[:1]).steps(1))
    parts = list(trainer_for(*chosen, *more.split(), "train.micro_batch_size=3").steps(1))
    for key in ("train/loss", "train/grad_norm", "train/aux_loss", "part/max_expert_load/layer_2"):
        assert [row[key] for row in parts] == pytest.approx([row[key] for row in whole], rel=1e-4), key


def test_muon_takes_each_expert_by_itself():
    torch.manual_seed(0)
    stack = torch.nn.Parameter(torch.randn(3, 6, 10))
    stack.grad = torch.randn(3, 6, 10) * torch.tensor([1, 10, 100])[:, None, None]
    alone = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    for matrix, gradient in zip(alone, stack.grad, strict=True):
        matrix.grad = gradient
    MuonOptimizer([{"params": [stack, *alone], "weight_decay": 0.1}], lr=0.1, momentum=0.9).step()
    torch.testing.assert_close(stack, torch.stack(alone))


def test_costs_are_a_count_by_formula(ablate):
    chosen = ["size=micro", "ffn=moe", "ffn.width=40", "ffn.shared=1", "ffn.active=3"]
    found, dense = (json.loads(ablate("describe", *it, "--json").out) for it in (chosen, ["size=micro", "ffn=none"]))
    expert, router, norm = 3 * 64 * 40, 64 * 8, 64
    assert found["params"] - dense["params"] == 4 * (9 * expert + router + norm)
    assert found["params_active"] - dense["params"] == 4 * (4 * expert + router + norm)
    assert found["flops_per_token"] - dense["flops_per_token"] == 6 * 4 * (4 * expert + router)


def test_mixtral_has_its_published_counts():
    """46.7B in all and 12.9B for each token."""
    from ablate.hf.importing import architecture_of

    costs = cost(architecture_of({"model_type": "mixtral"}))
    assert (round(costs.params / 1e9, 1), round(costs.params_active / 1e9, 1)) == (46.7, 12.9)


@pytest.mark.parametrize(
    ("what", "measure", "within"),
    [
        ("params", "params_non_embedding", 0.02),
        ("active_params", "params_active_non_embedding", 0.005),
        ("flops", "flops_per_token", 0.005),
    ],
)
@pytest.mark.parametrize("size", ["tiny", "124m"])
def test_matching_holds_either_count_or_the_flops(size, what, measure, within):
    def architecture(*overrides):
        return job_for("data=copy", f"size={size}", *overrides).architecture

    changes, _ = match(architecture("ffn=moe", "ffn.experts=16"), architecture(), what)
    ours, theirs = cost(architecture("ffn=moe", "ffn.experts=16", *as_overrides(changes))), cost(architecture())
    assert getattr(ours, measure) == pytest.approx(getattr(theirs, measure), rel=within if size == "tiny" else 0.02)


def test_diagnose_knows_a_collapsed_router(ablate, quick, out):
    chosen = [*quick, "ffn=moe", "model.n_layers=2", "ffn.experts=48", "ffn.active=1", "train.steps=30"]
    findings = []
    for name, balancing in (("none", ["ffn.balance=0"]), ("even", ["ffn.balance=0.1", "ffn.experts=4"])):
        assert ablate(*chosen, *balancing, "optimizer.lr=4e-2", f"output_dir={out / name}").code == 0
        findings.append(json.loads(ablate("diagnose", only_run(out / name), "--json").out))
    assert [it["finding"] for it in findings] == ["collapsed_router", "nothing_unusual"]
    assert findings[0]["try"][0].endswith("--step 0 ffn.balance=0.01")
    run = only_run(out / "none")
    assert metrics(run)[-1][f"part/idle_experts/layer_{findings[0]['layer']}"] >= 0.5
    assert record(run)["params_active"] < record(run)["params"] / 10


def test_a_run_with_a_bias_resumes_exactly(quick, ablate, out):
    chosen = [
        *quick,
        "preset=deepseek_v3_moe",
        "optimizer=muon",
        "train.checkpoint_every=4",
        "train.keep_checkpoints=all",
    ]
    assert ablate(*chosen).code == 0
    parent = only_run(out)
    assert ablate("fork", parent, "--step=4").code == 0
    assert len({record(path.parent)["val_loss"] for path in out.glob("runs/*/run.json")}) == 1
    assert library.load(parent).blocks[1].ffn.router.choice_bias.any()
