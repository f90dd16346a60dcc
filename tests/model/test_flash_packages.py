import sys
import types

import flash_stand_ins
import pytest

from ablate import terminal
from ablate.model.kernels.flash import find_package, installed_versions


@pytest.fixture(autouse=True)
def no_real_packages(monkeypatch):
    monkeypatch.setattr("ablate.model.kernels.flash.release_of", lambda distribution: "")
    monkeypatch.setattr(terminal, "_said", set())
    for name in (*flash_stand_ins.MODULE_NAMES.values(), "flash_attn_3"):
        monkeypatch.setitem(sys.modules, name, None)


def test_version_4_alone_is_not_taken_for_version_2(monkeypatch):
    flash_stand_ins.install(monkeypatch, 4)
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace())
    assert installed_versions() == {4}


def test_the_prototype_inside_version_2_is_not_taken_for_version_4(monkeypatch):
    flash_stand_ins.install(monkeypatch, 2)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", flash_stand_ins.module(4, backward_ignores_window=True))
    assert installed_versions() == {2}


@pytest.mark.parametrize("source", ["raise AttributeError('no ThrMma')", "import flash_attn_2_cuda"])
def test_a_package_that_fails_to_import_is_named_and_left_out(source, monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn")
    assert installed_versions() == set()
    assert find_package(2).problem.startswith("cannot be imported (")
    assert [said.split(" (")[0] for said in terminal._said] == ["flash-attn 2 cannot be imported"]
    assert find_package(3).problem == "is not installed"
