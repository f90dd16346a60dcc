"""muP and CompleteP, against the published table and by the coordinate check."""

import json
from dataclasses import replace

import pytest
import torch
from support import MODEL_GROUPS, every_option, job_for, tokens
from torch import nn

import ablate
from ablate.checks import coordinates
from ablate.checks.parts import judge_coordinates
from ablate.config.planner import open_planner
from ablate.model import init, layer, parametrization
from ablate.model.parameters import Role
from ablate.optim import optimizers as scaling

M, R = 4, 2  # the width and the depth over the base's
BASE = ["parametrization.base_width=16", "parametrization.base_head_dim=8"]
SHAPE = ["size=micro", "model.n_heads=2", "activation=relu", "model.bias=true"]
COMPLETE = [*SHAPE, "parametrization=completep", *BASE, "parametrization.base_depth=2"]


def settings_of(*overrides):
    """Each parameter's group, by name."""
    planner, lines = open_planner(overrides)
    model = ablate.build_model(overrides)
    groups = [group for optimizer in planner.spec(lines).optimizer._built(model) for group in optimizer.param_groups]
    held = {parameter: group for group in groups for parameter in group["params"]}
    return model, {name: held[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "std", "lr", "decay", "eps"),
    [  # Dey et al. 2025, table 1, with the epsilon of their code outside the layers
        ("embedding.weight", 0.02, 1, 1, 1 / M),
        ("blocks.1.mixer.q.weight", 0.02 / M**0.5, 1 / M, M, 1 / M / R),
        ("blocks.1.ffn.up.weight", 0.02 / M**0.5, 1 / M, M, 1 / M / R),
        ("blocks.1.ffn.down.weight", 0.02 / M**0.5 / (2 * 2) ** 0.5, 1 / M, M, 1 / M / R),
        ("blocks.1.ffn.up.bias", 0, 1, 0, 1 / M / R),
        ("blocks.1.ffn_input.weight", 0, 1, 0, 1 / M / R),
        ("final_norm.weight", 0, 1, 0, 1 / M),
        ("head.weight", 0.02, 1, 1, 1 / M),
    ],
)
def test_each_role_follows_the_published_table(name, std, lr, decay, eps):
    model, groups = settings_of(*COMPLETE, "init=gpt2", "optimizer.lr=0.01")
    assert float(model.get_parameter(name).detach().std()) == pytest.approx(std, rel=0.05)
    assert groups[name]["lr"] == pytest.approx(0.01 * lr)
    assert groups[name]["weight_decay"] == pytest.approx(0.1 * decay)
    assert groups[name]["eps"] == pytest.approx(1e-8 * eps)


def test_the_multipliers_follow_the_published_table():
    model = ablate.build_model([*COMPLETE, "model.scale_embeddings=true"])
    assert model.logit_scale == 1 / M
    assert model.embedding_scale == pytest.approx(16**0.5)
    assert model.blocks[0].mixer.kernel.scoring.scale == pytest.approx(8**0.5 / 32)
    assert model.blocks[0].branch_scale == 1 / R


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("decay", "shrinks_by"), [("coupled", 0.01 * 0.1), ("independent", 1e-4)])
def test_weights_shrink_as_fast_as_in_the_base_model(optimizer, decay, shrinks_by):
    _, groups = settings_of(*COMPLETE, f"optimizer={optimizer}", f"optimizer.decay={decay}", "optimizer.lr=0.01")
    for name in ("embedding.weight", "blocks.0.ffn.up.weight", "head.weight"):
        assert groups[name]["lr"] * groups[name]["weight_decay"] == pytest.approx(shrinks_by)


def test_muons_update_has_the_spectral_norm_of_the_base_models():
    """Its update has a spectral norm of lr * 0.2 * sqrt(the longer side), and should go as sqrt(rows / columns)."""
    model, groups = settings_of(*COMPLETE, "optimizer=muon", "ffn=moe", "model.bias=false", "optimizer.lr=1")
    assert groups["blocks.0.mixer.q.weight"]["lr"] == pytest.approx(M**-0.5)
    assert groups["blocks.0.mixer.out.weight"]["lr"] == pytest.approx(M**-0.5)
    experts = [groups[name]["lr"] for name, parameter in model.named_parameters() if parameter.ndim == 3]
    assert experts == pytest.approx([M**-0.5] * 8, rel=1e-6)
    assert groups["embedding.weight"]["lr"] == 1


@pytest.mark.parametrize("more", [[], ["preset=gemma2"], ["init=gpt2"], ["init=xavier", "optimizer=muon"]])
def test_at_the_base_size_it_is_the_standard_model(more):
    (standard, theirs), (complete, ours) = (
        settings_of(*more, f"parametrization={name}") for name in ("standard", "completep")
    )
    assert torch.equal(standard(tokens()), complete(tokens()))
    for key in ("lr", "weight_decay"):
        assert [group[key] for group in ours.values()] == [group[key] for group in theirs.values()]


def test_every_part_has_its_growing_sides_found():
    """By the shapes of a model that is really built at twice the width, with twice the heads."""
    groups = [
        group
        for group in MODEL_GROUPS
        if group not in ("preset", "init", "parametrization", "activation", "norm_placement")
    ]
    for option in every_option(groups):
        shared = ["size=micro", "parametrization=mup", "parametrization.base_width=32", option]
        shared.append("parametrization.base_head_dim=16")
        with torch.device("meta"):
            small, large = (
                ablate.build_model([*shared, f"model.d_model={16 * heads}", f"model.n_heads={heads}"])
                for heads in (4, 8)
            )
        for name, weight in small.growth().items():
            if name in large.growth() and weight.role in (Role.HIDDEN, Role.RESIDUAL, Role.HEAD):
                grown = large.get_parameter(name).shape[-1] / small.get_parameter(name).shape[-1]
                assert weight.column_ratio == pytest.approx(grown, rel=0.02), (option, name)


def test_a_role_has_its_own_learning_rate(quick):
    factors = ["optimizer.lr=0.01", "optimizer.lr_factors.tokens=5", "optimizer.lr_factors.hidden=0.5"]
    _, groups = settings_of(*COMPLETE, *factors, "optimizer.decay=independent")
    assert groups["embedding.weight"]["lr"] == pytest.approx(0.05)
    assert groups["embedding.weight"]["weight_decay"] == pytest.approx(1e-4 / 0.05)
    assert groups["blocks.0.ffn.up.weight"]["lr"] == pytest.approx(0.005 / M)
    assert groups["blocks.0.ffn.down.weight"]["lr"] == pytest.approx(0.01 / M)
    with pytest.raises(ablate.UsageError, match=r"lr_factors\.head would be ignored"):
        job_for(*quick, "model.tie_embeddings=true", "optimizer.lr_factors.head=2")


@pytest.fixture
def own_parts(tmp_path, no_plugins):
    """A block with its own wiring and torch's own layers, and an optimizer that takes all parameters as one."""
    (tmp_path / "own.py").write_text("""
import torch, ablate

class _Wired(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.norm, self.mixer = layer.build_norm(), layer.build_mixer()
        self.plain = torch.nn.Linear(layer.shape.d_model, layer.shape.d_model, bias=False)
        self.taps = torch.nn.Conv1d(layer.shape.d_model, layer.shape.d_model, 1, groups=layer.shape.d_model, bias=False)
    def forward(self, x, frame):
        return x + self.mixer(self.norm(x), frame) + self.plain(self.taps(self.norm(x).mT).mT)

class Wired(ablate.Block, kind="wired"):
    def build(self, layer):
        return _Wired(layer)

class Plain(ablate.Optimizer, kind="plain"):
    def build(self, model):
        return torch.optim.Adam(model.parameters(), self.lr)
""")
    ablate.load_plugin(tmp_path / "own.py")
    return ["block=wired", "optimizer=plain"]


@pytest.fixture
def failures(monkeypatch):
    """The coordinate check along one axis, at sizes that take a second."""
    monkeypatch.setattr(coordinates, "WIDTHS", (64, 128, 256))
    monkeypatch.setattr(coordinates, "DEPTHS", (4, 8, 16))
    monkeypatch.setattr(coordinates, "SEEDS", 1)

    def check(axis, *overrides):
        planner, lines = open_planner(overrides)
        measured = coordinates.measure_coordinates(planner, lines, [axis])
        return [result.name for result in judge_coordinates(measured, planner.spec(lines)).failures]

    return check


@pytest.mark.parametrize("axis", ["width", "depth"])
@pytest.mark.parametrize("more", [[], ["optimizer=muon"], ["preset=gpt2"], ["model.scale_embeddings=true"]])
def test_completep_passes_the_coordinate_check(axis, more, failures):
    assert failures(axis, "parametrization=completep", *more) == []


@pytest.mark.parametrize("axis", ["width", "depth"])
def test_a_plug_in_passes_it_without_saying_anything(axis, own_parts, failures):
    assert failures(axis, "parametrization=completep", *own_parts) == []
    assert f"change in the activations, against the {axis}" in failures(axis, *own_parts)
    model, groups = settings_of(*COMPLETE, *own_parts, "optimizer.lr=1")
    assert isinstance(model.blocks[0].plain, nn.Linear)
    assert (groups["blocks.0.plain.weight"]["lr"], groups["blocks.0.taps.weight"]["lr"]) == (1 / M, 1)


def is_hidden(weight):
    return weight.role in (Role.HIDDEN, Role.RESIDUAL)


RULE_MUTANTS = {
    "hidden init": (is_hidden, lambda w, r: {"init": 1.0}, "width", []),
    "head init": (lambda w: w.role is Role.HEAD, lambda w, r: {"init": r.width**-0.5}, "width", []),
    "init by depth": (is_hidden, lambda w, r: {"init": r.depth**-0.5}, "depth", []),
    "hidden rate": (is_hidden, lambda w, r: {"adamw_lr": 1.0}, "width", []),
    "hidden rate by its root": (is_hidden, lambda w, r: {"adamw_lr": r.width**-0.5}, "width", []),
    "hidden rate by depth": (is_hidden, lambda w, r: {"adamw_lr": r.depth**-0.5}, "depth", []),
    "embedding rate": (lambda w: w.role is Role.TOKENS, lambda w, r: {"adamw_lr": 1 / r.width}, "width", []),
    "head rate": (lambda w: w.role is Role.HEAD, lambda w, r: {"adamw_lr": 1 / r.width}, "width", []),
    "gain rate": (lambda w: w.role is Role.OWN, lambda w, r: {"adamw_lr": 1 / r.width}, "width", []),
    "Muon at AdamW's rate": (is_hidden, lambda w, r: {"muon_lr": 1 / r.width}, "width", ["optimizer=muon"]),
    "Muon unscaled": (is_hidden, lambda w, r: {"muon_lr": 1.0}, "width", ["optimizer=muon"]),
}


@pytest.mark.parametrize("name", RULE_MUTANTS)
def test_a_mutant_of_each_rule_fails_it(name, failures, monkeypatch):
    applies, changes, axis, more = RULE_MUTANTS[name]

    def mutant(weight, ratios):
        rule = parametrization.rule_for(weight, ratios)
        return replace(rule, **changes(weight, ratios)) if applies(weight) else rule

    for module in (init, scaling):
        monkeypatch.setattr(module, "rule_for", mutant)
    assert failures(axis, "parametrization=completep", *more)


def test_an_embedding_that_starts_smaller_as_it_widens_fails_it(failures, monkeypatch):
    fill = init.Init._fill

    def mutant(self, weight, std, stream, uniform):
        fill(
            self,
            weight,
            std * weight.shape[1] ** -0.5 if stream[1] == "embedding.weight" else std,
            stream,
            uniform=uniform,
        )

    monkeypatch.setattr(init.Init, "_fill", mutant)
    assert "activations at the start, against the width" in failures("width", "parametrization=mup")


@pytest.mark.parametrize(
    ("multiplier", "axis"), [("embedding", "width"), ("scores", "width"), ("logits", "width"), ("branch", "depth")]
)
def test_a_mutant_of_each_multiplier_fails_it(multiplier, axis, failures, monkeypatch):
    def mutant(ratios, **switches):
        return replace(parametrization.multipliers_for(ratios, **switches), **{multiplier: 1.0})

    monkeypatch.setattr(layer, "multipliers_for", mutant)
    assert failures(axis, "parametrization=completep", "model.scale_embeddings=true")


def test_the_command_fails_standard_and_warns_of_mups_depth(ablate, out, failures):
    standard = ablate("check", "--coordinates", f"output_dir={out}", "--json")
    found = json.loads(standard.out)
    failed = {result["name"] for result in found["results"] if result["status"] == "failed"}
    assert standard.code == 1
    assert {"updates of the weights, against the width", "change in the activations, against the depth"} <= failed
    assert next((out / "checks").glob("*.png")).read_bytes().startswith(b"\x89PNG")
    mup = ablate("check", "--coordinates", f"output_dir={out}", "parametrization=mup")
    assert (mup.code, "completep also covers the depth" in mup.text) == (0, True)
    assert "would be ignored" in ablate("check", "--coordinates", "model.d_model=32").text
