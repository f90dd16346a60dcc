"""What is shared, linked, read-only or under git, and checkpoints that have gone."""

import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, curves, job_for, only_run, record, run_folders, strict_json

from ablate.cli import run
from ablate.errors import UsageError
from ablate.jobs.opening import import_model
from ablate.store.files import staged
from ablate.store.outputs import Store
from ablate.store.sweep import SweepFolder

TINY = ["model.d_model=16", "model.n_layers=1", "model.n_heads=2", "train.steps=6", "train.seq_len=16"]
TINY += ["train.batch_size=2", "train.eval_every=null", "train.probe_every=null", "train.precision=fp32"]
KEEPING = ["train.checkpoint_every=2", "train.keep_checkpoints=all"]


@pytest.fixture(scope="module")
def tiny(micro):
    return [*micro, *TINY]


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny):
    out = tmp_path_factory.mktemp("keeping") / "outputs"
    assert run([*tiny, *KEEPING, f"output_dir={out}"]) == 0
    return out


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stored(original, here):
    """A finished run in `outputs`, with checkpoints at steps 2, 4 and 6."""
    return only_run(shutil.copytree(original, "outputs"))


@pytest.fixture
def clean(ablate):
    def cleaned(*arguments):
        return strict_json(ablate("clean", *arguments, "--yes", "--json").out)

    return cleaned


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps_in(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/step-*"))]


@pytest.mark.parametrize("release", ["fcb79f9", "43c3a16"])
def test_all_that_a_release_stored_is_known_as_ablates(release, clean, here):
    shutil.copytree(ROOT / "tests/release" / release / "stored", "outputs")
    shutil.rmtree("outputs/sweeps")
    for folder in run_folders("outputs"):
        (folder / "run.json").write_text(json.dumps(record(folder) | {"status": "finished"}))
    assert clean("--unused")["notes"] == []
    assert run_folders("outputs") == []
    assert {path.name for path in Path("outputs/cache").iterdir() if path.is_dir()} <= {"tokenizers"}


@pytest.mark.thorough
def test_a_run_is_ablates_with_its_wandb_log_and_its_plug_ins_modules(tiny, ablate, clean, here, no_plugins):
    Path("kept_shapes").mkdir()
    Path("kept_shapes/__init__.py").write_text("from . import soft\n")
    Path("kept_shapes/soft.py").write_text("import torch\nSoft = torch.nn.Softsign\n")
    Path("part.py").write_text(
        "import ablate, kept_shapes\nclass Soft(ablate.Activation, kind='soft'):\n"
        "    def build(self): return kept_shapes.soft.Soft()\n"
    )
    result = ablate("--plugin", "part.py", *tiny, "activation=soft", "wandb.mode=offline")
    assert result.code == 0, result.text
    folder = only_run("outputs")
    assert (folder / "plugins/kept_shapes/soft.py").exists()
    assert list(folder.glob("wandb/offline-run-*"))
    for name in ("plugins/mended.py", "wandb/notes.txt"):
        (folder / name).touch()
        assert f"{folder} stays, since ablate did not make its {name}." in clean("--unused")["notes"]
        (folder / name).unlink()
    clean("--unused")
    assert not folder.exists()


def test_a_download_is_cleaned_and_a_users_is_not(stored, clean):
    for name in ("0123456789abcdef/rows.jsonl", "mine/rows.jsonl"):
        Path("outputs/cache/downloads", name).parent.mkdir(parents=True)
        Path("outputs/cache/downloads", name).write_text('"a row"\n')
    clean()
    assert [path.name for path in Path("outputs/cache/downloads").iterdir()] == ["mine"]


def test_a_cache_stays_while_another_output_folder_reads_it(stored, tiny, clean):
    job = job_for(*tiny, "output_dir=other", "data.cache_dir=outputs/cache")
    assert "The caches stay, since something is training." in clean()["notes"]
    assert len(job.corpus.train[0:100]) == 100
    del job
    gc.collect()
    clean()
    assert not list(Path("outputs/cache").glob("text-*"))


def test_nothing_is_cleaned_through_a_link(stored, clean):
    before = contents("outputs")
    Path("linked").mkdir()
    for name in ("runs", "cache"):
        Path("linked", name).symlink_to(f"../outputs/{name}")
    found = clean("linked", "--unused")
    assert (found["items"], len(found["notes"]), contents("outputs")) == ([], 2, before)


def test_folders_that_share_their_runs_share_their_claims(stored):
    Path("linked").mkdir()
    Path("linked/runs").symlink_to("../outputs/runs")
    with Store(Path("linked")).claim(record(stored)["hash"]):
        assert Store(Path("outputs")).is_claimed(record(stored)["hash"])


@pytest.mark.parametrize("route", ["runs", "run", "init_from"])
def test_a_run_stays_while_another_output_folder_uses_it(route, stored, tiny, ablate, clean):
    command = [*tiny, "output_dir=other"]
    if route == "init_from":
        command.append(f"init_from={stored}")
    else:
        target = stored.parent if route == "runs" else stored
        link = Path("other", *target.parts[1:])
        link.parent.mkdir(parents=True)
        link.symlink_to(target.absolute())
    assert ablate(*command).code == 0
    clean("--unused")
    assert (stored / "checkpoints/final.safetensors").exists()
    shutil.rmtree("other")
    clean("--unused")
    assert not stored.exists()


def test_a_copy_of_an_unfinished_run_is_not_resumed(stored, tiny, ablate):
    (stored / "run.json").write_text(json.dumps(record(stored) | {"status": "interrupted"}))
    backup = stored.rename(stored.with_name(f"backup-{record(stored)['hash']}"))
    before = contents(backup)
    assert "is a copy, or has been renamed" in ablate(*tiny).text
    (new,) = set(run_folders("outputs")) - {backup}
    assert (contents(backup), record(new)["status"]) == (before, "finished")


def test_a_folder_that_is_written_again_keeps_a_users_files(tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("meta.json", "train.bin", "notes.txt"):
        (tmp_path / "folder" / name).write_text("old")
    with staged(tmp_path / "folder") as draft:
        draft.mkdir()
        for name in ("meta.json", "train.bin"):
            (draft / name).write_text("new")
    found = {path.name: text for path, text in contents(tmp_path).items()}
    assert found == {"meta.json": b"new", "train.bin": b"new", "notes.txt": b"old"}


def test_an_import_never_replaces_that_of_another_model(tmp_path):
    class Other:
        name = "someone/else"

    target = shutil.copytree(ROOT / "tests/release/fcb79f9/stored/models/llama", tmp_path / "llama")
    with pytest.raises(UsageError, match="holds the import of llama"):
        import_model(Other(), target)


@pytest.mark.thorough
def test_a_named_plot_replaces_only_a_plot_of_ablates(stored, tiny, ablate):
    assert ablate(*tiny, "activation=relu").code == 0
    command = ["compare", *run_folders("outputs"), "--plot", "figures/curves.png"]
    assert [ablate(*command).code for _ in range(2)] == [0, 0]
    assert [path.name for path in Path("figures").iterdir()] == ["curves.png"]
    users = next(ROOT.glob("results/*/forest.png")).read_bytes()
    Path("figures/curves.png").write_bytes(users)
    assert "is no plot of ablate's" in ablate(*command).text
    assert Path("figures/curves.png").read_bytes() == users


@pytest.mark.parametrize(
    ("keep", "lost", "again"), [("all", None, [2, 4, 6]), ("all", 4, [2, 4, 6]), (2, None, [4, 6])]
)
def test_checkpoints_that_have_gone_are_made_again(keep, lost, again, stored, tiny, ablate, clean):
    command = [*tiny, *KEEPING, f"train.keep_checkpoints={keep}"]
    assert "Already finished" in ablate(*command).text
    if lost:
        (stored / f"checkpoints/step-{lost:08d}/optimizer.safetensors").unlink()
    else:
        clean()
    before = contents(stored)
    assert "Already finished" in ablate(*tiny).text
    assert "has lost checkpoints" in ablate(*command).text
    (repeat,) = set(run_folders("outputs")) - {stored}
    assert (steps_in(repeat), curves(repeat), contents(stored)) == (again, curves(stored), before)
    assert "Already finished" in ablate(*command).text


def test_a_run_is_not_repeated_for_checkpoints_from_before_it_resumed_or_forked(stored, tiny, ablate):
    assert ablate("fork", stored, "--step=4", "optimizer.lr=1e-3").code == 0
    assert "Already finished" in ablate("fork", stored, "--step=4", "optimizer.lr=1e-3").text
    (stored / "run.json").write_text(json.dumps(record(stored) | {"status": "interrupted"}))
    for step in (2, 6):
        shutil.rmtree(stored / f"checkpoints/step-{step:08d}")
    assert "resuming after step 4" in ablate(*tiny, *KEEPING).text
    assert "Already finished" in ablate(*tiny, *KEEPING).text


READING = """
import json, sys
from ablate.cli import run
sys.exit(max(run(command) for command in json.loads(sys.argv[1])))
"""


@pytest.mark.thorough
def test_a_read_only_folder_still_answers(tiny, ablate, here, tmp_path, monkeypatch):
    read_only = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro outputs outputs && exec "$@"', "sh"]
    assert ablate("-m", *tiny, "activation=relu,gelu", "wandb.group=both", "hydra/launcher=basic").code == 0
    if not shutil.which("unshare") or subprocess.run([*read_only, "true"], check=False).returncode:
        pytest.skip("no read-only mount can be made here")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    first = str(run_folders("outputs")[0])
    commands = [["compare", "outputs/sweeps/both"], ["clean", "--unused"], ["ls"], ["ls", "--sweeps"], ["status"]]
    commands += [["report"], ["diagnose", first]]
    command = [*read_only, sys.executable, "-c", READING, json.dumps(commands)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "withheld" in result.stdout.partition("Curves:")[0]
    assert len(list(tmp_path.glob("ablate-*/*.png"))) == 2


def staged_by_git():
    for command in (["init", "-q"], ["add", "-A"]):
        subprocess.run(["git", "-c", "core.excludesFile=", *command], check=True)
    return subprocess.run(["git", "ls-files"], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize(
    ("command", "created"),
    [
        ("output_dir=some/where data.cache_dir=else/where", "else/where"),
        ("prepare", "outputs/cache"),
        ("prepare data.cache_dir=elsewhere", "elsewhere"),
        ("prepare output_dir=runs/first", "runs/first/cache"),
        ("sweep activation=relu,gelu tune=none seeds=2 --dry-run", "outputs/cache"),
        pytest.param("-m hydra/launcher=basic data.cache_dir=elsewhere", "outputs/sweeps", marks=pytest.mark.thorough),
    ],
)
def test_git_stages_nothing_of_a_folder_that_ablate_created(command, created, tiny, ablate, here):
    result = ablate(*command.split(), *tiny)
    assert result.code == 0, result.text
    assert Path(created).exists()
    for above in ("some", "else", "runs"):
        Path(above).mkdir(exist_ok=True)
        Path(above, "mine.txt").touch()
    assert staged_by_git() == ["else/mine.txt", "runs/mine.txt", "some/mine.txt"]


def test_git_still_sees_the_users_files_in_a_folder_that_was_there(tiny, ablate, here):
    mine = ["cache/mine.txt", "mine.txt", "sweeps/mine.yaml"]
    for path in map(Path, mine):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert ablate(*tiny, "output_dir=.").code == 0
    SweepFolder.named(Path(), "question").agree_on_precision("fp32")
    locks = ["cache/.live", "cache/lock"]  # which are empty
    assert staged_by_git() == sorted([*mine, *locks])


@pytest.mark.thorough
def test_git_ignores_an_import_and_sees_an_export(original, ablate, here):
    assert ablate("export", only_run(original), "models/mine").code == 0
    assert ablate("import", "models/mine").code == 0
    Path("outputs/models/mine/notes.txt").touch()
    assert ablate("import", "models/mine").code == 0
    assert Path("outputs/models/mine/notes.txt").exists()
    assert {str(Path(name).parent) for name in staged_by_git()} == {"models/mine"}
