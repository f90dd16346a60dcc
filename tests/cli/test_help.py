import os
import sys

import pytest
from support import MODEL_GROUPS, options, shell, without

from ablate.cli.arguments import COMMANDS

WITHOUT_TORCH = without("torch", "wandb")


def test_help_lists_commands_and_groups_without_torch():
    result = shell("--help", command=WITHOUT_TORCH)
    assert result.code == 0, result.text
    for word in [*(f"ablate {name}" for name in COMMANDS), *MODEL_GROUPS, *options("position")]:
        assert word in result.text


def test_each_commands_help_needs_no_torch():
    source = """
import sys
sys.modules["torch"] = sys.modules["wandb"] = None
from contextlib import suppress
from ablate.cli import COMMANDS, run
for name in COMMANDS:
    with suppress(SystemExit):
        run([name, "--help"])
"""
    result = shell(command=[sys.executable, "-c", source])
    assert result.code == 0, result.text
    for name in COMMANDS:
        assert f"usage: ablate {name} " in result.text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ablate norm=l", {"norm=layernorm", "norm=layernorm_no_bias"}),
        ("ablate -m preset=gemma2 position=alibi attention.kv", {"attention.kv_heads="}),
        ("ablate stat", {"status"}),
    ],
)
def test_tab_completion(line, expected):
    result = shell("-sc", "query=bash", command=WITHOUT_TORCH, env=os.environ | {"COMP_LINE": line})
    assert set(result.text.split()) == expected


def test_cfg_shows_the_resolved_config(ablate):
    result = ablate("preset=gemma2", "--cfg", "job", "position=alibi", "--resolve")
    assert "kind: alibi" in result.out
    assert "kv_heads: 2" in result.out
    assert "theta" not in result.out
