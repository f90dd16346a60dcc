"""No arm wins by what came along with its change: more tokens, other code, another precision or a faster device."""

import json
import shlex
import shutil

import pytest
from support import record, run_folders
from synthetic import bowl, draw_nothing, launch_with, noise
from tokenizers import Tokenizer, decoders, models, normalizers

GRID = ["optimizer.lr=4e-3,8e-3,1.6e-2", "seed=0,1,2"]
THETAS = ["position.theta=1000", "position.theta=2000"]


@pytest.fixture
def run(ablate, quick, monkeypatch):
    draw_nothing(monkeypatch)

    def loss(spec):
        return 2 + noise(spec) + bowl(spec) + 1000 / spec.train.tokens - 0.3 * (spec.position.theta == 2000)

    def run(*arguments, shared=quick):
        trained = launch_with(monkeypatch, loss)
        result = ablate(*arguments, *shared, "--json")
        result.budgets = {(spec.train.steps, spec.train.tokens) for spec in trained}
        result.report = json.loads(result.out)
        return result

    return run


def edit(out, theta, **changes):
    for folder in run_folders(out):
        if f"theta: {theta}" in (folder / "config.yaml").read_text():
            (folder / "run.json").write_text(json.dumps(record(folder) | changes))


def only_effect(result):
    (effect,) = result.report["comparisons"]
    return effect["verdict"], effect["reason"]


@pytest.mark.parametrize(
    ("arguments", "budgets"),
    [
        (["train.batch_size=8,16"], {(8, 2048), (4, 2048)}),
        (["train.seq_len=32,16"], {(8, 2048), (16, 2048)}),
        (["train.batch_size=8,16", "match=none"], {(8, 2048), (8, 4096)}),
    ],
)
def test_a_sweep_holds_the_tokens_equal(arguments, budgets, run):
    assert run("sweep", *arguments, "tune=none", "seeds=2").budgets == budgets


def test_an_arm_that_names_its_steps_keeps_them(run, tmp_path):
    (tmp_path / "own.yaml").write_text("arms: {a: [], b: [train.batch_size=16, train.steps*=1]}")
    assert run("sweep", tmp_path / "own.yaml", "tune=none", "seeds=2").budgets == {(8, 2048), (8, 4096)}


def test_a_batch_that_no_steps_can_match_is_refused(run):
    result = run("sweep", "train.batch_size=8,24")
    assert (result.code, "add match=none" in result.text, result.budgets) == (2, True, set())


def test_a_multirun_does_not_credit_a_batch_with_its_tokens(run):
    result = run("-m", "train.batch_size=8,16", *GRID)
    assert only_effect(result) == ("withheld", "batch_size=16 differs from the baseline by +100% in training tokens")
    decided = run(*shlex.split(result.report["deciding_command"])[1:], "seeds=3", shared=[])
    assert only_effect(decided)[0] != "better"


def test_compare_gives_no_verdict_across_code_or_precisions(run, out):
    run("-m", "position.theta=1000,2000", *GRID)
    shutil.rmtree(out / "sweeps")
    as_trained = record(run_folders(out)[0])
    other = "bf16" if as_trained["precision"] == "fp32" else "fp32"

    def compared(**changes):
        edit(out, 1000, **{key: as_trained[key] for key in ("code", "precision")} | changes)
        return only_effect(run("compare", *THETAS, "--dir", out, shared=[]))

    assert compared()[0] == "better"
    assert compared(code="0" * 12) == ("withheld", "the runs were trained by different versions of ablate's code")
    assert compared(precision=other) == ("withheld", "train.precision=auto gave the runs different precisions")


@pytest.mark.parametrize(("normalizer", "code"), [(normalizers.NFC(), 0), (normalizers.Replace("e", "a"), 2)])
def test_a_tokenizer_does_not_win_by_the_text_that_it_loses(normalizer, code, run, corpus, tmp_path):
    letters = sorted(set(corpus.read_text(encoding="utf-8")))
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "mine.json"))
    arms = f"tokenizer=bytes,{tmp_path}/mine.json"
    for command in (["sweep", arms], ["-m", arms, *GRID]):
        result = run(*command, "--dry-run")
        assert (result.code, "of the text, so its bits per byte" in result.text) == (code, bool(code)), result.text


def test_a_speed_is_not_judged_across_devices(run, out):
    command = ["sweep", "position.theta=1000,2000", "tune=none", "seeds=3"]
    run(*command)
    edit(out, 2000, device_name="a faster card", tokens_per_s=1e6)
    verdict = only_effect(run(*command, "metric=tokens_per_s"))
    assert verdict == ("withheld", "the runs were timed on different kinds of device")
