"""What a sweep or a multirun asks of the config: typed changes, and the fields that a cell does not have."""

from unittest.mock import Mock

import pytest

from ablate import plugins
from ablate.config.composer import Composer
from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.jobs.run_spec import RunSpec

LEAKY = """
import torch, ablate
class Leaky(ablate.Activation, kind="leaky"):
    slope: float = 0.1
    def build(self):
        return torch.nn.LeakyReLU(self.slope)
"""


@pytest.fixture
def planner():
    return Planner(Composer.bundled())


@pytest.mark.parametrize(
    ("arm", "changes", "written"),
    [
        ("", {"seed": 3, "optimizer.lr": 1e-5}, "seed=3 optimizer.lr=1e-05"),
        ("seed=7", {"seed": 3}, "seed=3"),
        ("", {"train.grad_clip": None, "model.bias": True}, "train.grad_clip=null model.bias=true"),
        ("", {"optimizer.betas": (0.8, 0.9)}, "optimizer.betas=[0.8,0.9]"),
        ("", {"optimizer.decay": "independent"}, "optimizer.decay=independent"),
        ("preset=gemma2", {"train.seq_len": 16}, "train.seq_len=16"),
        ("stability=z_loss", {"stability.z_loss.weight": 0.01}, "stability.z_loss.weight=0.01"),
        ("pattern=hybrid pattern.mixer=kda", {"pattern.mixer.key_dim": 8}, "pattern.mixer.key_dim=8"),
    ],
)
def test_a_change_gives_the_job_of_the_written_override(arm, changes, written, planner, quick):
    arm = [*quick, *arm.split()]
    unchanged = planner.job(arm)
    changed = planner.job(arm, changes)
    expected = Planner(Composer()).job([*arm, *written.split()])
    assert changed.spec == expected.spec
    assert (changed.hash, changed.label, changed.overrides) == (expected.hash, expected.label, expected.overrides)
    assert changed.hash != unchanged.hash
    assert planner.spec(arm) == unchanged.spec


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("label=run${seed}", "run{seed}"),
        ("label=run${.seed}", "run{seed}"),
        ("label=lr${optimizer.lr}", "lr{rate}"),
        ("label=lr${oc.select:optimizer.lr}", "lr{rate}"),
        ("label='lr${optimizer[lr]}'", "lr{rate}"),
        ("wandb.project=lr${..optimizer.lr} label=${wandb.project}", "lr{rate}"),
        ("wandb.project=lr label='lr${optimizer.${wandb.project}}'", "lr{rate}"),
        ("wandb.project=seed label='run${${wandb.project}}'", "run{seed}"),
        ("wandb.project=seed label='run${.${wandb.project}}'", "run{seed}"),
        ("optimizer.betas=[0.5,${..lr}] label=beta${optimizer.betas.1}", "beta{rate}"),
    ],
)
def test_an_interpolation_follows_a_change(line, expected, planner, quick):
    for seed, rate in [(1, 0.25), (2, 0.25), (2, 0.125)]:
        job = planner.job([*quick, *line.split()], {"seed": seed, "optimizer.lr": rate})
        assert job.spec.label == expected.format(seed=seed, rate=rate)


def test_an_arm_is_composed_once(quick, monkeypatch):
    composer = Composer.bundled()
    draft = Mock(wraps=composer.draft)
    monkeypatch.setattr(composer, "draft", draft)
    planner = Planner(composer)
    assert [planner.job(quick, {"seed": seed}).spec.seed for seed in range(3)] == [0, 1, 2]
    assert draft.call_count == 1


def test_a_default_follows_a_change_unless_it_is_changed_itself(planner):
    arm = ["pattern=sliding"]
    assert [planner.spec(arm, {"train.seq_len": length}).pattern.window for length in (64, 32)] == [16, 8]
    assert planner.spec(arm, {"train.seq_len": 64, "pattern.window": 5}).pattern.window == 5


def test_a_budget_in_tokens_follows_a_change(planner):
    arm = ["size=micro", "train.tokens_per_param=2"]
    steps = planner.spec(arm, {"train.batch_size": 8}).train.steps
    assert planner.spec(arm, {"train.batch_size": 4}).train.steps == pytest.approx(2 * steps, abs=1)
    assert planner.spec(arm, {"train.steps": 5, "train.tokens_per_param": None}).train.steps == 5
    with pytest.raises(UsageError, match="both set the budget"):
        planner.spec(arm, {"train.steps": 5})


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"position.theta": 5.0}, "position.theta"), ({"model": 5}, "model"), ({"seed": -1}, "seed=-1")],
)
def test_a_wrong_change_is_refused(changes, words, planner):
    with pytest.raises(UsageError, match=words):
        planner.spec(["position=alibi"], changes)


@pytest.mark.parametrize(
    ("kept", "absent"),
    [
        ("position=rope position.theta=5", ""),
        ("position=alibi seed=3", "position.theta=5"),
        ("position=alibi", "++position.theta=5 ~position.local_theta"),
        ("position=alibi norm={eps:0.1}", "position={theta:5}"),
        ("attention=gqa attention.kv_heads=2", "attention.kv_rank=8"),
        ("stability=qk_norm stability.qk_norm.scope=whole", "stability.z_loss.weight=0.1"),
        ("stability=none", "stability.qk_norm.scope=whole"),
        ("pattern=hybrid pattern.mixer=kda pattern.mixer.key_dim=8", "pattern.mixer.state_dim=8"),
        ("pattern=hybrid pattern.mixer.state_dim=8", "pattern.mixer.key_dim=8"),
        ("pattern=full", "pattern.mixer=kda pattern.mixer.key_dim=8"),
        ("preset=gemma2 pattern.window=4 stability.attn_softcap.cap=9", "stability.qk_norm.scope=whole"),
        ("preset=bloom", "position.theta=5"),
        ("preset=gemma2 pattern=full", "pattern.window=4"),
        ("position=alibi hydra.launcher.retries=0", "position.theta=5"),
    ],
)
def test_fields_that_the_chosen_options_lack_are_left_out(kept, absent, planner):
    kept, absent = kept.split(), absent.split()
    assert planner.composer.without_absent_fields([*kept, *absent]) == kept
    assert planner.composer.without_absent_fields([*absent, *kept]) == kept
    planner.spec(kept)


def test_a_mistyped_key_outside_the_groups_stays_to_be_refused(planner):
    assert planner.composer.without_absent_fields(["model.n_layer=2", "position.theta=5"])[0] == "model.n_layer=2"


def test_a_plugins_option_has_its_own_fields(planner, tmp_path, no_plugins):
    (tmp_path / "leaky.py").write_text(LEAKY)
    plugins.load_plugin(tmp_path / "leaky.py")
    fields = ["activation.slope=0.3", "activation.tanh=true"]
    without_absent = planner.composer.without_absent_fields
    assert without_absent(["activation=leaky", *fields]) == ["activation=leaky", "activation.slope=0.3"]
    assert without_absent(["activation=geglu", *fields]) == ["activation=geglu", "activation.tanh=true"]


def test_a_plugin_in_place_of_a_default_option_comes_and_goes(tmp_path, no_plugins):
    composer = Composer()
    RunSpec.parse(composer.values([]))
    (tmp_path / "mine.py").write_text(LEAKY.replace('"leaky"', '"swiglu"'))
    plugins.load_plugin(tmp_path / "mine.py")
    assert composer.values([])["activation"] == {"kind": "swiglu", "slope": 0.1}
    no_plugins()
    assert composer.values(["norm=layernorm"])["activation"] == {"kind": "swiglu"}
