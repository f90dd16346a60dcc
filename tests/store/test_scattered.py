"""Whatever a user leaves in an output folder is still there, untouched, after every command that writes."""

import gc
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from support import record, shell
from synthetic import launch_with, noise

from ablate.cli import run

TINY = ["model.d_model=16", "model.n_layers=1", "model.n_heads=2", "train.steps=6", "train.seq_len=16"]
TINY += ["train.batch_size=2", "train.eval_every=null", "train.precision=fp32", "train.checkpoint_every=1"]
BPE = ["tokenizer=bpe", "tokenizer.vocab_size=280"]
IN_THIS_PROCESS = "hydra/launcher=basic"
SWEEP = ["sweep", "position=rope,alibi", "tune=none"]

# Names that are close to ablate's own.
ANYWHERE = ["notes.txt", "mine.py", "plot.png", "run.json.bak", ".notes.2024.partial", "step-3/weights.bin", "data/a"]
LURES = [
    "cache/downloads/raw.zip",
    "cache/downloads/0123456789abcdef/raw.zip",
    "cache/new/notes.txt",
    "cache/text-notes.txt",
    "cache/text-0123456789abcdef/train.txt",
    "cache/tokens-gpt2/train.bin",
    "cache/tokens-0123456789abcdef/meta.json",
    "runs/mine-0123456789ab/train.log",
    "sweeps/grid/report.md",
    "checks/default.png",
    ".scratch/mine/mark",
    ".scratch/tmpmine/draft.txt",
    "index.html",
    "profile.png",
]


def named(label):
    return next(Path("outputs/runs").glob(f"{label}-" + "?" * 12))


def noisy(spec):
    return 2 + noise(spec)


def edit(folder, **changes):
    (folder / "run.json").write_text(json.dumps(record(folder) | changes))


@pytest.fixture(scope="module")
def original(tmp_path_factory, micro):
    """Runs of each kind that is cleaned or resumed, a sweep, and prepared text and tokens."""
    home = tmp_path_factory.mktemp("scattered")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for seed, label in enumerate(["kept", "stale", "failed", "stopped", "moved"], start=10):
            assert run([*micro, *TINY, *BPE, "train.keep_checkpoints=all", f"seed={seed}", f"label={label}"]) == 0
        patch.setattr("ablate.report.write.draw_all", lambda report, curves: {})
        launch_with(patch, noisy)
        assert run([*SWEEP, "seeds=2", *micro, *TINY]) == 0
        edit(named("stale"), code="0" * 12)
        edit(named("failed"), status="failed", cause="crash")
        edit(named("stopped"), status="interrupted")
        shutil.rmtree(named("stopped") / "checkpoints/step-00000006")
    return home


@pytest.fixture(autouse=True)
def in_a_copy(original, tmp_path, monkeypatch):
    shutil.copytree(original / "outputs", tmp_path / "outputs")
    monkeypatch.chdir(tmp_path)
    question = {"context": "the cat", "choices": ["sees", "moon"], "answer": 0}
    Path("questions.jsonl").write_text(json.dumps(question))


class User:
    """Scatters things through `outputs`, and remembers them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.own = []

    def scatter(self):
        folders = sorted(path for path in Path("outputs").rglob("*") if path.is_dir() and "/failed-" not in str(path))
        elsewhere = Path("elsewhere")
        self.write(elsewhere / "thesis.txt")
        self.write(elsewhere / ".thesis.txt.7.ablate.partial")
        for folder in self.random.sample(folders, 6):
            self.copy(folder)
        self.copy(named("stale"), name=named("stale").name + ".old")
        for folder in self.random.sample(folders, 10):
            self.write(folder / self.random.choice(ANYWHERE))
        for folder in self.random.sample(folders, 4):
            self.link(folder / "shortcut", self.random.choice([elsewhere, elsewhere / "thesis.txt", folder]))
        for lure in LURES:
            self.write(Path("outputs", lure))
        self.write(self.random.choice(sorted(named("stopped").glob("checkpoints/step-0000000?"))) / "notes.txt")
        self.write(self.random.choice(sorted(Path("outputs/cache").glob("tokens-*/train.bin"))).with_name("notes.txt"))
        self.copy(named("stopped"), name="backup-" + record(named("stopped"))["hash"])
        self.copy(Path("outputs/sweeps/position"), name="position-0a1b2c")  # as ablate might have named it
        self.copy(Path("outputs/sweeps/position"), name="position before")

    def move_a_run_behind_a_link(self):
        elsewhere, place = Path("elsewhere"), named("moved")
        self.own.append(place.rename(elsewhere / place.name))
        self.link(place, elsewhere / place.name)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.random.randbytes(20))
        self.own.append(path)

    def link(self, path, target):
        path.symlink_to(target.absolute())
        self.own.append(path)

    def copy(self, folder, name=None):
        name = name or self.random.choice(["{}.bak", "{} copy", "a-copy-of-{}", "{}-2"]).format(folder.name)
        self.own.append(shutil.copytree(folder, folder.with_name(name), symlinks=True))

    def belongings(self):
        found = {}
        for top in self.own:
            for path in [top] if top.is_symlink() else [top, *top.rglob("*")]:
                if path.is_symlink():
                    found[path] = os.readlink(path)  # noqa: PTH115
                elif path.is_file():
                    found[path] = (path.read_bytes(), path.stat().st_mtime_ns)
        return found

    def changed_since(self, before):
        after = self.belongings()
        return [path for path in before | after if before.get(path) != after.get(path)]


def usual_commands(base):
    yield [*base, *BPE, "seed=13"]  # resumes, and prunes its checkpoints
    yield [*base, *BPE, "-m", "seed=10", "wandb.group=grid"]  # which is done, so the pool only clears up
    yield ["prepare", *base, "data.val_fraction=0.2"]
    yield ["fork", named("kept"), "--step=4", "optimizer.lr=1e-3"]
    yield ["clean", "--yes"]
    yield [*base, *BPE, "seed=10", "train.keep_checkpoints=all"]
    yield ["clean", "--yes", "--unused"]


def slow_commands(base):
    yield [*base, "-m", "schedule=wsd", "train.steps=10,20", IN_THIS_PROCESS]  # which share a trunk
    yield ["sweep", "norm=rmsnorm,layernorm", *base, "tune=none", "seeds=2", IN_THIS_PROCESS]
    yield ["report"]
    yield [*SWEEP, "seeds=3", *base, IN_THIS_PROCESS]  # which goes on, and not in a copy
    yield ["report", "outputs/sweeps/position"]
    yield ["compare", named("kept"), next(Path("outputs/runs").glob("layernorm*"))]
    yield ["diagnose", named("kept")]
    yield ["eval", named("kept")]
    yield ["eval", named("kept"), "--tasks", "questions.jsonl"]
    yield ["check", "--coordinates", "parametrization=completep"]
    yield ["fork", named("kept"), "-m", "--step=4", "optimizer.lr=2e-3", IN_THIS_PROCESS]
    yield ["profile", *base]
    yield ["export", named("kept"), "exported"]
    yield ["import", "exported"]
    yield ["import", "exported"]


def all_commands(base):
    yield from slow_commands(base)
    yield from usual_commands(base)


@pytest.mark.parametrize(
    ("seed", "commands"),
    [
        (0, usual_commands),
        pytest.param(1, all_commands, marks=pytest.mark.thorough),
    ],
)
def test_no_command_touches_what_a_user_left(seed, commands, micro, ablate, monkeypatch):
    monkeypatch.setattr("ablate.checks.coordinates.WIDTHS", (64, 128))
    monkeypatch.setattr("ablate.checks.coordinates.DEPTHS", (4, 8))
    user = User(seed)
    user.scatter()
    user.move_a_run_behind_a_link()
    before = user.belongings()
    failed = named("failed")  # the one run that the user leaves alone
    for command in commands([*micro, *TINY]):
        if command[0] == "clean":
            gc.collect()  # so that the last command's corpus is let go, as at the end of a process
        result = ablate(*command)
        assert result.code == 0, (command, result.text)
        assert user.changed_since(before) == [], command
    assert not failed.exists()


@pytest.mark.thorough
def test_sync_writes_in_no_copy(wandb_server):
    """It has a process of its own, as wandb needs, and few runs, since each takes a second."""
    for label in ("failed", "moved"):
        shutil.rmtree(named(label))
    for folder in Path("outputs/runs").glob("*seed-1*"):
        shutil.rmtree(folder)
    originals = {str(path) for kind in ("runs", "sweeps") for path in Path("outputs", kind).iterdir()}
    user = User(2)
    user.scatter()
    before = user.belongings()
    result = shell("sync", "outputs", "--include-disabled", "--json")
    assert result.code == 0, result.text
    synced = json.loads(result.text[result.text.index("{\n") :])
    assert set(synced["uploaded"]) == originals
    assert {"outputs/sweeps/position before", f"{named('stale')}.old"} <= set(synced["copies"])
    assert user.changed_since(before) == []
