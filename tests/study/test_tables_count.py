"""A table that only one model has counts, by every route. Expected sizes come from the shapes, and nothing trains."""

import json
import shlex
import shutil

import pytest
from support import ROOT, job_for, only_run, record
from synthetic import bowl, draw_nothing, launch_with, noise, write_run

from ablate.model.cost import cost
from ablate.store.run import RunFolder
from ablate.store.sizes import size_gap

WIDTH, VOCABULARY, CONTEXT = 64, 256, 32  # of size=micro, which has four layers
TABLE = WIDTH * VOCABULARY
VALUES = "attention.value_embeddings=true"
TIED = "model.tie_embeddings=true"
NARROW = ["model.d_model=16", "model.n_heads=2"]  # whose tables outweigh its FFNs
GRID = ["optimizer.lr=4e-3,8e-3,1.6e-2", "seed=0,1,2"]


@pytest.fixture
def run(ablate, quick, monkeypatch):
    draw_nothing(monkeypatch)

    def loss(spec):
        is_changed = spec.attention.value_embeddings or spec.position.kind == "learned"
        return 2 + noise(spec) + bowl(spec) - 0.3 * is_changed

    def run(*arguments, shared=quick):
        trained = launch_with(monkeypatch, loss)
        result = ablate(*arguments, *shared, "--json")
        result.trained = trained
        result.report = json.loads(result.out)
        return result

    return run


@pytest.mark.parametrize(
    ("arm", "baseline", "tables"),
    [
        ([VALUES], [], 2 * TABLE),
        ([], [TIED], TABLE),
        ([VALUES], [TIED], 3 * TABLE),
        ([VALUES, "model.n_layers=6"], [VALUES], TABLE),
        ([VALUES, "position=alibi"], [VALUES], 0),
        (["position=learned"], [], 0),
        (["model.bias=[head]"], [], 0),
        (["tokenizer=bpe", "tokenizer.vocab_size=280"], [], 0),
    ],
)
def test_which_tables_count_whichever_is_the_baseline(arm, baseline, tables, quick):
    ours, theirs = (cost(job_for(*quick, *overrides).architecture) for overrides in (arm, baseline))
    ratio = (ours.params_non_embedding + tables) / theirs.params_non_embedding
    assert size_gap(ours, theirs) == pytest.approx(ratio - 1)
    assert size_gap(theirs, ours) == pytest.approx(1 / ratio - 1)


def test_a_plug_ins_second_head_counts(run, no_plugins):
    example = ROOT / "examples/previous_token.py"
    base, arm = run("sweep", f"--plugin={example}", "objective=next_token,previous_token", "--dry-run").report["arms"]
    assert arm["params_further_tables"] == TABLE
    assert arm["params"] == pytest.approx(base["params"], rel=0.005)


@pytest.mark.parametrize("values", ["attention.value_embeddings=false,true", "model.tie_embeddings=false,true"])
def test_a_sweep_gives_both_arms_one_total(values, run):
    report = run("sweep", values, "tune=none", "seeds=2").report
    base, arm = report["arms"]
    assert arm["params"] == pytest.approx(base["params"], rel=0.005)
    assert "Total parameters differ" not in report["answer"]
    fewer_flops = 1 - arm["flops_per_token"] / base["flops_per_token"]
    assert (f"takes {fewer_flops:.0%} fewer FLOPs" in report["answer"]) == (fewer_flops > 0.1)


def test_a_table_too_large_to_match_is_refused_until_the_user_leaves_it_out(run):
    command = ["sweep", "attention.value_embeddings=false,true", *NARROW, "tune=none", "seeds=2"]
    refused = run(*command)
    assert (refused.code, refused.trained) == (2, [])
    assert "add match=non_embedding" in refused.text
    for match in ("non_embedding", "flops", "none"):
        report = run(*command, f"match={match}").report
        base, arm = (arm["params"] for arm in report["arms"])
        assert arm - base == 2 * (16 * VOCABULARY + 2)  # two tables, with a gate for each head
        assert f"has {arm / 1e3:.3g}k against the baseline's {base / 1e3:.3g}k" in report["answer"]


def test_a_multirun_and_compare_withhold_the_verdict_and_name_a_sweep_that_runs(run, out):
    report = run("-m", "attention.value_embeddings=false,true", *NARROW, *GRID).report
    shutil.rmtree(out / "sweeps")
    compared = run("compare", "attention.value_embeddings=false", VALUES, "--dir", out, shared=[]).report
    for found in (report, compared):
        (effect,) = found["comparisons"]
        assert (effect["verdict"], "in parameters" in effect["reason"]) == ("withheld", True)
        assert "match=non_embedding" in found["deciding_command"]
    decided = run(*shlex.split(report["deciding_command"])[1:], shared=[]).report
    assert decided["comparisons"][0]["verdict"] == "better"


def test_learned_positions_keep_their_ffn_and_get_a_verdict(run):
    (effect,) = run("-m", "position=rope,learned", *GRID).report["comparisons"]
    assert effect["verdict"] == "better"
    base, arm = run("sweep", "position=rope,learned", "--dry-run").report["arms"]
    assert (arm["matched"], arm["params"] - base["params"]) == ([], CONTEXT * WIDTH)


@pytest.mark.parametrize("overrides", [[], [TIED, VALUES], [VALUES, "position=learned", "model.bias=[head]"]])
def test_a_record_from_before_tables_were_counted_gets_their_sizes(overrides, quick, out):
    write_run(job_for(*quick, *overrides), 2.0)
    folder = only_run(out)
    stored = record(folder)
    del stored["params_own_head"], stored["params_further_tables"]
    (folder / "run.json").write_text(json.dumps(stored))
    opened = RunFolder(folder).record()
    assert opened.params_own_head == (0 if TIED in overrides else TABLE)
    assert opened.params_further_tables == (2 * TABLE if VALUES in overrides else 0)


@pytest.mark.parametrize(
    ("values", "upgrade"),
    [("attention=mha,mqa", []), ("attention.value_embeddings=false,true", ["match=non_embedding"])],
)
def test_a_sweep_from_before_tables_were_counted_goes_on_in_its_folder(values, upgrade, run, out):
    command = ["sweep", values, "tune=none"]
    folder = run(*command, "seeds=2", "match=non_embedding").report["path"]
    (path,) = out.glob("sweeps/*/sweep.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3, "match": "params"}))
    resumed = run(*command, "seeds=3", *upgrade)
    assert (resumed.report["path"], [spec.seed for spec in resumed.trained]) == (folder, [2, 2])
