"""Training, sweeping and reading from Python, with parts that are in no plug-in file."""

import json
import linecache
import sys
import types

import pytest
import torch
from support import metrics, record, run_folders, shell, tokens
from synthetic import launch_with, noise

import ablate as library
from ablate import plugins
from ablate.spec import GROUPS

CELL = """
import torch.nn.functional as F
import ablate
from torch import nn

SLOPE = {slope}

def leaky(x):
    return F.leaky_relu(x, SLOPE)

class _Leaky(nn.Module):
    def forward(self, x):
        return leaky(x)  {comment}

class Leaky(ablate.Activation, kind="leaky"):
    def build(self):
        return _Leaky()
"""
SMALL = ["model.d_model=16", "model.n_layers=1", "model.n_heads=2", "train.steps=8", "train.probe_every=null"]
SWEEP = {"question": "Is <b>leaky</b> better?", "arms": {"relu": ["activation=relu"], "leaky": ["activation=leaky"]}}


@pytest.fixture(scope="module")
def notebook():
    """Runs source as a notebook runs a cell: in one module, and under a file name that only linecache knows."""
    module = sys.modules["notebook"] = types.ModuleType("notebook")

    def run_cell(source):
        name = f"/nowhere/cell-{len(linecache.cache)}.py"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        exec(compile(source, name, "exec"), module.__dict__)

    yield run_cell
    plugins.adopt({})
    del sys.modules["notebook"], GROUPS["activation"]["leaky"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("python")


@pytest.fixture(scope="module")
def lines(micro, home):
    return [*micro, *SMALL, f"output_dir={home}"]


@pytest.fixture(scope="module")
def study(notebook, lines):
    notebook(CELL.format(slope=0.1, comment=""))
    with_threads = torch.get_num_threads()
    torch.set_num_threads(2)  # a process that has used torch's threads cannot fork
    torch.ones(2000, 2000).exp().sum()
    torch.set_num_threads(with_threads)
    return library.sweep(SWEEP | {"tune": "none"}, [*lines, "seeds=2"])


def test_train_gives_what_the_command_stores(quick, ablate):
    state = torch.get_rng_state()
    run = library.train(quick)
    assert torch.equal(state, torch.get_rng_state())
    assert (run.status, run.val_loss) == ("finished", record(run.path)["val_loss"])
    assert list(run.metrics["train/loss"]) == [row["train/loss"] for row in metrics(run.path)]
    assert torch.equal(run.model()(tokens()), library.load(run.path)(tokens()))
    assert library.open_run(run.path).val_loss == run.val_loss
    result = ablate(*quick, "--json")
    assert (json.loads(result.out)["path"], "not trained again" in result.text) == (str(run.path), True)
    with pytest.raises(library.UsageError, match="list of overrides"):
        library.train("size=micro")


def test_a_sweep_trains_a_part_from_a_cell(study, home):
    losses = study.runs.pivot(index="seed", columns="arm", values="val_loss")
    assert study.comparisons["leaky"] == library.open_sweep(home).comparisons["leaky"]
    assert study.comparisons["leaky"].difference == pytest.approx((losses["leaky"] - losses["relu"]).mean())
    assert study.answer.startswith("leaky ")
    assert "<b>leaky" not in study._repr_html_()
    copy = next(home.glob("runs/leaky*/plugins/*.py"))
    assert "SLOPE = 0.1" in copy.read_text()
    assert shell("--plugin", copy, "sample", copy.parent.parent, "--tokens", "2").code == 0


def test_a_cell_that_is_run_again_is_another_run_only_if_its_code_changed(study, notebook, lines, home):
    trained = study.runs.query("arm == 'leaky' and seed == 0").iloc[0]
    notebook(CELL.format(slope=0.1, comment="# only a comment"))
    assert str(library.train([*lines, "activation=leaky"]).path) == trained["path"]
    notebook("SLOPE = 0.5")
    assert library.train([*lines, "activation=leaky"]).val_loss != trained["val_loss"]
    notebook("import torch; SLOPE = torch.tensor(0.5)")
    with pytest.raises(library.UsageError, match="SLOPE, a Tensor"):
        library.train([*lines, "activation=leaky"])
    notebook("SLOPE = 0.1")


def test_the_final_judgement_has_fresh_seeds_and_unseen_text_and_is_drawn_once(study, notebook, lines, home, ablate):
    notebook(CELL.format(slope=0.1, comment=""))
    library.train([*lines, "data.val_bytes=3000"])  # which has seen more of the held-out text
    other = {"arms": {"relu": ["activation=relu"], "gelu": ["activation=gelu"]}, "tune": "none", "seeds": 2}
    (home / "other.yaml").write_text(json.dumps(other))
    before = {(record(folder)["seed"], record(folder)["val_hash"]) for folder in run_folders(home)}
    result = shell("sweep", home / "other.yaml", *lines, "--final")
    assert result.code == 0, result.text
    final = library.open_sweep(home / "sweeps" / "other-final")
    assert set(final.runs["data.val_skip"]) == {3000}
    for path in final.runs["path"]:
        own = record(library.open_run(path).path)
        assert all(own["seed"] != seed and own["val_hash"] != text for seed, text in before)
    assert "final judgement" in final.answer
    assert "2 ideas have been tried against this baseline" in final.answer

    again = json.loads(ablate("sweep", home / "other.yaml", *lines, "--final", "--dry-run", "--json").out)
    assert (again["name"], again["done"]) == ("other-final", 4)
    too_much = ablate("sweep", home / "other.yaml", *lines, "data.val_bytes=99999", "--final", "--dry-run")
    assert (too_much.code, "none is left" in too_much.text) == (2, True)


def test_a_final_judgement_says_where_its_text_may_not_be_new(study, lines, home, monkeypatch, ablate):
    launch_with(monkeypatch, lambda spec: 2 + noise(spec))
    sweep = {"arms": {"relu": ["activation=relu"], "elu": ["activation=elu"]}, "tune": "none", "seeds": 2}
    (home / "resplit.yaml").write_text(json.dumps(sweep))
    result = ablate("sweep", home / "resplit.yaml", *lines, "data.val_fraction=0.2", "--final", "--json")
    assert "may not be new, since earlier runs held out text by another data.val_fraction" in result.out


def test_reading_needs_no_torch(study, home):
    source = f"""
import sys; sys.modules["torch"] = None
import ablate
frame, study = ablate.runs({str(home)!r}), ablate.open_sweep({str(study.path)!r})
assert {{"activation.kind", "optimizer.lr", "params", "flops_per_token", "clip_rate"}} <= set(frame), list(frame)
assert len(study.runs) == 4 and len(ablate.open_run(frame["path"][0]).metrics) == 8
from ablate.cli import run
assert run(["ls", {str(home)!r}]) == run(["clean", {str(home)!r}]) == run(["compare", str(study.path)]) == 0
"""
    result = shell(command=[sys.executable, "-c", source])
    assert result.code == 0, result.text


def test_a_mistake_in_a_sweep_is_raised_in_the_caller(lines):
    with pytest.raises(library.UsageError, match="needs exactly one of"):
        library.sweep({"seeds": 2}, lines)


def test_ablates_own_options_are_there_before_a_users_class():
    """Latent attention is in a module that the user's base does not import."""
    source = """
import ablate

class Mine(ablate.MultiHead, kind="mla"):
    pass

assert Mine.replaced_option.__module__.startswith("ablate.")
assert isinstance(ablate.build_model(["size=micro", "attention=mha"]).architecture.attention, ablate.MultiHead)
"""
    result = shell(command=[sys.executable, "-c", source])
    assert result.code == 0, result.text


def test_every_public_name_is_there():
    assert {"train", "sweep", "Activation", "UsageError", "__version__"} <= set(library.__all__) <= set(dir(library))
    for name in library.__all__:
        assert getattr(library, name) is not None
    assert not hasattr(library, "no_such_name")


@pytest.mark.thorough
def test_a_script_with_no_main_guard_runs_once(quick, tmp_path):
    script = tmp_path / "script.py"
    sweep = {"arms": {"relu": ["activation=relu"], "gelu": ["activation=gelu"]}, "tune": "none", "seeds": 1}
    script.write_text(f"import ablate\nprint('began')\nprint(ablate.sweep({sweep!r}, {quick!r}).complete)\n")
    result = shell(command=[sys.executable, script])
    assert result.code == 0, result.text
    assert result.text.count("began") == 1
    assert result.text.endswith("True\n")
