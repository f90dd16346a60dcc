import json
import runpy

import pytest
from support import ROOT

script = runpy.run_path(str(ROOT / "benchmarks/gpu_tables.py"))


def store(folder, card="NVIDIA H100", rehearsal=False):
    figures = {"alone": {"tokens_per_s": 412345.6, "peak_memory_bytes": 2**34, "kernel": "sdpa"}}
    part = {
        "card": card,
        "versions": {"torch": "2.11.0"},
        "rehearsal": rehearsal,
        "complete": False,
        "figures": figures,
    }
    (folder / "card").mkdir()
    (folder / "card/peers.json").write_text(json.dumps(part))


def test_the_docs_are_what_the_stored_figures_give():
    assert script["docs_from"](script["FIGURES"]) == script["DOCS"].read_text()


def test_only_what_was_measured_is_filled_in(tmp_path):
    assert script["tables"]({}).count("not measured") == 8
    store(tmp_path)
    docs = script["docs_from"](tmp_path)
    assert "| NVIDIA H100, torch 2.11.0 | Target |" in docs
    assert "412,346 tokens/s in 16.0 GiB, with sdpa (the part is not finished)" in docs
    assert docs.count("| not measured |") == 7


@pytest.mark.parametrize("origin", [{"card": "null GPU"}, {"rehearsal": True}])
def test_a_rehearsals_figures_never_enter_the_docs(origin, tmp_path):
    store(tmp_path, **origin)
    with pytest.raises(ValueError, match="a rehearsal's figures"):
        script["docs_from"](tmp_path)
