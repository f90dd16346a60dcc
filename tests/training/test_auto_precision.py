"""`pytest --auto-precision` decides what `auto` comes to, in the tests' process and in those that they start."""

import sys

import pytest
from support import ROOT, shell

INNER_TEST = """
from support import only_run, record, shell, trainer_for

def test_here_and_in_a_subprocess(quick, out, request):
    wanted = request.config.getoption("--auto-precision")
    assert trainer_for(*quick).runtime.precision == wanted
    assert shell(*quick, "train.steps=1").code == 0
    assert record(only_run(out))["precision"] == wanted
"""


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_option_reaches_every_process(precision, tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER_TEST)
    arguments = ["-c", ROOT / "pyproject.toml", "-p", "conftest", f"--auto-precision={precision}"]
    result = shell(*arguments, tmp_path / "test_inner.py", command=[sys.executable, "-m", "pytest"])
    assert "1 passed" in result.text, result.text
