"""ls, compare, clean, status and --json, over one output folder with runs of every kind."""

import csv
import json
import os
import shutil
import subprocess

import pytest
import yaml
from scipy import stats
from support import ABLATE, record, run_folders, shell, strict_json

import ablate as library
from ablate.cli import run
from ablate.cli.arguments import COMMANDS
from ablate.spec import flatten
from ablate.store.configs import config_columns
from ablate.store.files import in_use
from ablate.store.outputs import Store
from ablate.store.run import RunFolder

SMALL = ["model.d_model=16", "model.n_layers=1", "model.n_heads=2", "train.steps=8", "train.probe_every=null"]
KEEPING = ["train.checkpoint_every=4", "train.keep_checkpoints=all"]


def edit(folder, **changes):
    (folder / "run.json").write_text(json.dumps(record(folder) | changes))


def named(home, label):
    return next(folder for folder in run_folders(home) if record(folder)["label"] == label)


@pytest.fixture(scope="module")
def original(tmp_path_factory, micro):
    home = tmp_path_factory.mktemp("archive") / "outputs"
    lines = [*micro, *SMALL, *KEEPING, f"output_dir={home}"]
    result = shell("-m", *lines, "activation=relu,gelu", "seed=0,1,2", "wandb.group=both")
    assert result.code == 0, result.text
    for seed, label in enumerate(["alone", "stale", "failed", "interrupted", "parent"]):
        assert run([*lines, f"seed={seed}", f"label={label}"]) == 0
    assert run(["fork", str(named(home, "parent")), "--step=4", "label=fork", "optimizer.lr=1e-3"]) == 0
    edit(named(home, "stale"), code="of-no-release")
    edit(named(home, "activation=gelu seed=2"), code="of-no-release")
    edit(named(home, "failed"), status="failed", cause="crash", error="It broke.", val_loss=None)
    edit(named(home, "interrupted"), status="interrupted", val_loss=None)
    edit(named(home, "fork"), status="interrupted", val_loss=None)
    return home


@pytest.fixture
def home(original, tmp_path):
    return shutil.copytree(original, tmp_path / "outputs")


@pytest.fixture
def asked(ablate):
    """A command's one JSON document."""
    return lambda *arguments: strict_json(ablate(*arguments, "--json").out)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


def test_ls_gives_each_runs_size_sweeps_and_staleness(home, asked, ablate):
    listed = {run["label"]: run for run in asked("ls", home)["runs"]}
    assert listed["alone"]["bytes"] == sum(map(len, files_in(named(home, "alone")).values()))
    assert {label for label, run in listed.items() if run["stale"]} == {"stale", "activation=gelu seed=2"}
    assert (listed["alone"]["sweeps"], listed["activation=relu seed=0"]["sweeps"]) == ([], ["both"])
    assert named(home, "alone").name in ablate("ls", home).out
    (question,) = asked("ls", home, "--sweeps")["sweeps"]
    assert question["answer"] == library.open_sweep(home).answer


@pytest.mark.parametrize(
    ("conditions", "count"),
    [
        ("activation=relu", 3),
        ("activation=relu,gelu seed=1", 2),
        ("optimizer.lr=8e-3 status=failed", 1),
        ("stale=true", 2),
        ("sweeps=both", 6),
        ("stability=[]", 12),
        ("model.bias=true", 0),
    ],
)
def test_ls_chooses_by_any_column(original, conditions, count, asked):
    assert len(asked("ls", original, *conditions.split())["runs"]) == count


def test_the_columns_are_the_configs_and_the_csv_has_them(original):
    folder = named(original, "activation=gelu seed=1")
    config = dict(flatten(yaml.safe_load((folder / "config.yaml").read_text())))
    columns = config_columns(RunFolder(folder))
    for key, value in config.items():
        assert key.startswith("stability.") or columns[key] == (tuple(value) if isinstance(value, list) else value)
    with (original / "sweeps" / "both" / "report.csv").open(newline="") as file:
        row = next(row for row in csv.DictReader(file) if row["run"] == folder.name)
    assert (row["activation.kind"], row["model.d_model"], row["optimizer.betas"]) == ("gelu", "16", "[0.9,0.95]")


def test_compare_gives_one_verdict_however_the_runs_are_named(home, asked):
    relu, gelu = ([named(home, f"activation={name} seed={seed}") for seed in range(3)] for name in ("relu", "gelu"))
    paired = stats.ttest_rel(*([record(folder)["val_loss"] for folder in group] for group in (gelu, relu)))
    sweep = home / "sweeps" / "both"
    for groups in (
        [*relu, *gelu[::-1]],
        [sweep],
        [f"{sweep}:relu", f"{home}/runs/activation-gelu*"],
        ["activation=relu", "activation=gelu", "--dir", home],
    ):
        found = asked("compare", *groups)
        (effect,) = found["comparisons"]
        assert effect["interval"] in [pytest.approx(list(paired.confidence_interval(level))) for level in (0.95, 0.955)]
        assert (found["differences"], found["planned"]) == ({"activation": ["relu", "gelu"]}, True)
        assert found["comparisons"][0]["verdict"] == "withheld"
    assert (home / "comparisons").joinpath(found["plot"]).read_bytes().startswith(b"\x89PNG")


def test_compare_gives_no_verdict_that_the_runs_do_not_support(home, ablate):
    relu = f"{home}/runs/activation-relu*"
    assert "one seed gives no verdict" in ablate("compare", relu, named(home, "alone")).out
    assert "no seed has a result in both" in ablate("compare", relu, named(home, "parent")).out
    edit(named(home, "activation=gelu seed=0"), status="diverged", val_loss=None)
    shutil.rmtree(home / "sweeps")
    result = ablate("compare", relu, f"{home}/runs/activation-gelu*")
    assert "unstable: 1 of 3 runs of B diverged" in result.out
    assert "was not planned" in result.out
    assert "To decide it: ablate sweep activation=relu,gelu size=micro" in result.out
    edit(named(home, "alone"), val_hash="other")
    assert "different validation text" in ablate("compare", relu, named(home, "alone")).out


def test_clean_removes_nothing_without_yes(home, asked, ablate):
    before = files_in(home)
    shown = asked("clean", home, "--unused")
    assert (ablate("clean", home, "--y").code, files_in(home)) == (2, before)
    assert asked("clean", home, "--unused", "--yes")["bytes"] == shown["bytes"]
    assert sum(map(len, before.values())) - sum(map(len, files_in(home).values())) == shown["bytes"]


@pytest.mark.parametrize(("flags", "gone"), [([], {"stale", "failed"}), (["--unused"], {"stale", "failed", "alone"})])
def test_clean_leaves_what_a_report_or_another_run_rests_on(home, flags, gone, ablate):
    labels = {record(folder)["label"] for folder in run_folders(home)}
    whole = [folder for folder in run_folders(home) if record(folder)["label"] not in {"stale", "failed", "alone"}]
    before, answer = list(map(files_in, whole)), library.open_sweep(home).answer
    assert ablate("clean", home, "--yes", *flags).code == 0
    assert {record(folder)["label"] for folder in run_folders(home)} == labels - gone
    assert (list(map(files_in, whole)), library.open_sweep(home).answer) == (before, answer)
    assert not list(home.glob("cache/text-*"))
    if "alone" not in gone:
        assert [path.name for path in (named(home, "alone") / "checkpoints").iterdir()] == ["final.safetensors"]


def test_clean_leaves_the_origin_of_a_run_and_a_failure_that_its_sweep_would_resume(home, micro, ablate, tmp_path):
    (tmp_path / "best").symlink_to(named(home, "stale"))
    assert ablate(*micro, "train.steps=2", f"init_from={tmp_path / 'best'}", f"output_dir={home}").code == 0
    (tmp_path / "best").unlink()
    edit(named(home, "activation=relu seed=0"), status="failed", cause="crash")
    before = set(run_folders(home)) - {named(home, "failed")}
    ablate("clean", home, "--yes")
    assert set(run_folders(home)) == before


def test_clean_leaves_a_live_run_and_the_caches_that_it_reads(home, ablate):
    with Store(home).claim(record(named(home, "stale"))["hash"]):
        assert "something is training" in ablate("clean", home, "--yes", "--unused").out
    assert named(home, "stale").exists()
    with in_use(home / "sweeps" / "both" / ".live"):
        ablate("clean", home, "--yes")
    assert list(home.glob("cache/text-*"))


def test_clean_leaves_every_run_where_a_sweep_cannot_be_read(home, ablate):
    (home / "sweeps" / "both" / "sweep.json").write_text("{")
    before = run_folders(home)
    assert "Every run stays" in ablate("clean", home, "--yes", "--unused").out
    assert run_folders(home) == before


def test_status_fits_the_terminal_and_says_each_current_error_once(home, ablate, asked, monkeypatch):
    edit(named(home, "interrupted"), status="failed", error="It broke.")
    edit(
        named(home, "stale"),
        status="failed",
        error="An old error.",
        overrides=record(named(home, "alone"))["overrides"],
    )
    shown = ablate("status", home).out
    assert (shown.count("It broke."), "An old error." in shown, "1 failed and done since" in shown) == (1, False, True)
    assert [run["error"] for run in asked("status", home)["runs"] if run["superseded"]] == ["An old error."]
    result = shell("status", "outputs", cwd=home.parent, env=os.environ | {"COLUMNS": "60", "LINES": "14"})
    table = result.text.partition("It broke.")[0].splitlines()[:-1]
    assert len(result.text.splitlines()) < 14
    assert max(map(len, table)) <= 60
    assert "--all shows" in result.text


@pytest.mark.parametrize("typed", ["snyc", "syn", "clear", "claen", "x"])
def test_a_mistyped_command_never_suggests_one_that_uploads_or_deletes(typed, ablate):
    said = ablate(typed).text.partition("key=value.")[2]
    assert said.strip()
    assert "sync" not in said
    assert "clean" not in said


@pytest.mark.parametrize("command", [*COMMANDS, "-m", "size=micro"])
def test_every_command_gives_its_error_as_json(command, ablate):
    result = ablate(command, "--no-such-flag", "--json")
    document = strict_json(result.out)
    assert (result.code, document["format"], document["error"]["code"]) == (2, 1, "usage")


def test_json_stays_one_document_through_a_failure_and_a_plug_ins_prints(
    home, tmp_path, asked, no_plugins, monkeypatch
):
    (tmp_path / "loud.py").write_text(
        "import ablate, torch\nprint('hello')\nclass Dead(ablate.Activation, kind='dead'):\n"
        "    def build(self): return torch.nn.Threshold(1e9, 0)\n"
    )
    found = asked("--plugin", tmp_path / "loud.py", "check", "size=micro", "model.n_layers=1", "activation=dead")
    assert (found["passed"], found["error"]["code"]) == (False, "check_failed")
    (named(home, "alone") / "run.json").write_text("{")
    assert asked("diagnose", next(home.glob("runs/alone-*")))["error"]["code"] == "damaged"
    monkeypatch.setattr("ablate.store.inventory.runs_at", lambda path: 1 / 0)
    assert asked("ls", home)["error"]["code"] == "internal"


@pytest.mark.thorough
def test_a_multirun_prints_its_report_as_json_and_its_progress_elsewhere(original, micro, tmp_path):
    lines = [*micro, *SMALL, f"output_dir={tmp_path}", "norm=rmsnorm,layernorm", "--json"]
    result = subprocess.run([*ABLATE, "-m", *lines], capture_output=True, text=True, check=True)
    assert strict_json(result.stdout)["answer"] == library.open_sweep(tmp_path).answer
    assert "Training 2 runs" in result.stderr
