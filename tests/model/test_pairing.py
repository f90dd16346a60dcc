"""Which initial weights two arms share."""

import pytest
import torch
from support import ROOT, job_for, only_run, options
from torch import nn

import ablate as library
from ablate.errors import UsageError
from ablate.model.parameters import seed_names


def weights(*overrides, **arguments):
    return dict(library.build_model(["size=micro", *overrides], **arguments).named_parameters())


@pytest.mark.parametrize("init", options("init"))
def test_by_position_matrices_of_different_shapes_share_their_overlap(init):
    wide, narrow = (weights(f"init={init}", "init.by_position=true", f"model.ffn_ratio={ratio}") for ratio in (8, 3))
    differing = [name for name in wide if wide[name].shape != narrow[name].shape]
    assert differing
    for name in differing:
        rows, columns = narrow[name].shape
        ratios = wide[name][:rows, :columns] / narrow[name]  # each keeps the scale that its own shape asks for
        assert ratios.std() < 1e-5 < ratios.mean()


def test_by_position_keeps_the_scale_and_repeats_no_tile():
    model = weights("init.by_position=true", "model.d_model=256", "model.ffn_ratio=2", "activation=relu")
    matrix = next(weight for weight in model.values() if weight.shape == (512, 256)).detach()
    assert matrix.std() == pytest.approx(256**-0.5, rel=0.02)
    tiles = matrix.reshape(4, 128, 2, 128).permute(0, 2, 1, 3).reshape(8, -1)
    assert (torch.corrcoef(tiles) - torch.eye(8)).abs().max() < 4 / 128


def test_the_quiet_recipe_is_its_settings_and_the_standard_one_is_none(quick):
    settings = ["schedule=linear", "schedule.warmup=0.4", "optimizer.weight_decay=1", "init.by_position=true"]
    assert job_for(*quick, "recipe=quiet").hash == job_for(*quick, *settings).hash
    assert job_for(*quick, "recipe=standard").hash == job_for(*quick).hash != job_for(*quick, "recipe=quiet").hash
    assert job_for(*quick, "recipe=quiet", "schedule=cosine").spec.schedule.kind == "cosine"


def test_a_fork_keeps_its_parents_recipe(ablate, quick, out):
    assert ablate(*quick, "recipe=quiet").code == 0
    parent = only_run(out)
    assert "would have no effect" in ablate("fork", parent, "--step=0", "recipe=standard").text
    assert "would be ignored" in ablate(*quick, f"init_from={parent}", "init.by_position=true").text


def test_a_wrapper_keeps_its_childs_weights(no_plugins):
    plain = weights()
    library.load_plugin(ROOT / "examples" / "short_conv.py")
    wrapped = {name.replace("mixer.attention.", "mixer."): own for name, own in weights("attention=short_conv").items()}
    assert all(torch.equal(wrapped[name], weight) for name, weight in plain.items())


def test_wraps_must_name_a_child_whose_weights_keep_names_of_their_own():
    wrapper = nn.ModuleDict({"q": nn.Linear(2, 2), "inner": nn.ModuleDict({"q": nn.Linear(2, 2)})})
    model = nn.ModuleDict({"mixer": wrapper})
    wrapper.wraps = "iner"
    with pytest.raises(UsageError, match="Did you mean inner"):
        seed_names(model)
    wrapper.wraps = "inner"
    with pytest.raises(UsageError, match="would start from the same values"):
        seed_names(model)
