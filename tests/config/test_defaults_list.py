"""The files that choices select are those that Hydra selects, and what Hydra refuses is refused in its words."""

import random
from unittest.mock import Mock

import pytest
from hydra._internal.defaults_list import create_defaults_list
from hydra.errors import HydraException
from support import options

from ablate.config.composer import Composer
from ablate.config.defaults_list import defaults_list
from ablate.config.layers import own_groups
from ablate.config.overrides import parse
from ablate.config.resolvers import own_globals

GLOBAL = "# @package _global_\n"
FILES = {
    "self_first": "defaults: [_self_, config]",
    "chooses": "defaults: [config, {override norm: dyt}, {override preset: gemma2}, _self_]",
    "has_slots": "defaults: [config, {experiment: null}, {optional extra: nothing}, _self_]",
    "follows": "defaults: [config, {extra: '${norm}'}, _self_]",
    "may_follow": "defaults: [config, {optional extra: '${norm}'}, _self_]",
    "must_choose": "defaults: [config, {optional extra: '???'}, _self_]",
    "deep/primary": GLOBAL + "defaults: [/config, _self_]",
    "extra/rmsnorm": "# @package model\nn_layers: 2",
    "extra/layernorm": "defaults: [_self_, rmsnorm]",
    "extra/nonparametric": GLOBAL + "defaults: [{override /position: alibi}]",
    "experiment/follows_too_early": GLOBAL + "defaults: [{/extra: '${norm}'}]",
    "experiment/alibi": GLOBAL + "defaults: [{override /position: alibi}]",
    "experiment/on_alibi": GLOBAL + "defaults: [_self_, alibi, {override /stability: [z_loss, qk_norm]}]",
    "experiment/preset": GLOBAL + "defaults: [{override /preset: llama3}, {override /hydra/launcher: basic}]",
    "experiment/packages": GLOBAL + "defaults: [{/attention@pattern.mixer: kda}, {/extra@train: [rmsnorm]}]",
    "experiment/no_header": "defaults: [{override /norm: dyt}]",
    "experiment/twice": GLOBAL + "defaults: [{/norm: rmsnorm}]",
    "experiment/two_selves": GLOBAL + "defaults: [_self_, alibi, _self_]",
    "experiment/override_first": GLOBAL + "defaults: [{override /norm: dyt}, alibi]",
    "experiment/absent": GLOBAL + "defaults: [{override /norm: nothing}]",
    "experiment/computed_item": GLOBAL + "defaults: [{optional /extra: ['${norm}']}]",
    "norm/too_late": "defaults: [{override /position: alibi}]",
}
ORDINARY = [
    "config",
    "config stability=[z_loss,qk_norm] attention=gqa data=fineweb_edu tokenizer=some/name",
    "config preset=gemma2 recipe=quiet schedule=wsd",
    "config +experiment=on_alibi preset=olmo2",
    "config +experiment=[alibi,preset] position=none",
    "config +experiment=packages +extra=rmsnorm",
    "self_first +experiment=alibi",
    "chooses +experiment=preset",
    "chooses norm=layernorm",
    "has_slots",
    "has_slots experiment=alibi extra=rmsnorm",
    "deep/primary norm=dyt",
    "follows",
    "follows +experiment=alibi",
    "follows norm=dyt extra=rmsnorm",
    "follows norm=layernorm",
    "may_follow",
    "may_follow norm=dyt",
]
UNUSUAL = ["has_slots ~extra", "follows ~extra"]
REFUSED = [
    "nowhere",
    "must_choose",
    "follows norm=dyt",
    "follows norm=nonparametric position=none",
    "config +experiment=follows_too_early",
    "config experiment=alibi",
    "config ~experiment",
    "config norm=too_late",
    "config +experiment=no_header",
    "config +experiment=twice",
    "config +experiment=two_selves",
    "config +experiment=override_first",
    "config +experiment=absent",
    "config +experiment=computed_item",
]


def random_choices(seed):
    rng = random.Random(seed)
    groups = {"preset", *rng.sample(sorted(own_groups()), 6)}
    return " ".join(["config", *(f"{group}={rng.choice(options(group))}" for group in sorted(groups))])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    conf = tmp_path_factory.mktemp("conf")
    for name, text in FILES.items():
        (conf / name).parent.mkdir(exist_ok=True)
        (conf / f"{name}.yaml").write_text(text)
    return Composer(conf).library.repository


@pytest.fixture
def asked_hydra(monkeypatch):
    spy = Mock(wraps=create_defaults_list)
    monkeypatch.setattr("ablate.config.defaults_list.create_defaults_list", spy)
    with own_globals():
        yield spy


def arguments_of(command):
    name, *lines = command.split()
    return name, [parse(line) for line in lines]


def places(files):
    return [(file.config_path, file.package, file.primary) for file in files if "hydra/" not in file.config_path]


def of_the_run(options):
    return {group: option for group, option in options.items() if not group.startswith("hydra/")}


@pytest.mark.parametrize("command", [*ORDINARY, *UNUSUAL, *map(random_choices, range(12))])
def test_the_files_and_their_order_are_hydras(command, repository, asked_hydra):
    ours = defaults_list(repository, *arguments_of(command))
    hydras = create_defaults_list(repository, *arguments_of(command), prepend_hydra=True, skip_missing=False)
    assert places(ours.files) == places(hydras.defaults)
    assert of_the_run(ours.options) == of_the_run(hydras.overrides.known_choices)
    assert asked_hydra.called == (command in UNUSUAL)


@pytest.mark.parametrize("command", REFUSED)
def test_what_hydra_refuses_is_refused(command, repository, asked_hydra):
    with pytest.raises(HydraException) as hydras:
        create_defaults_list(repository, *arguments_of(command), prepend_hydra=True, skip_missing=False)
    with pytest.raises(HydraException) as ours:
        defaults_list(repository, *arguments_of(command))
    assert str(ours.value) == str(hydras.value)
