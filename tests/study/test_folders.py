"""A report is never wrong, and never lost."""

import errno
import json
import shutil

import pytest
import torch
from support import finish, job_for, patched, record, run_folders, shell, spawn, strict_json
from synthetic import bowl, launch_with, noise

from ablate.errors import UsageError
from ablate.store import numerics
from ablate.store.sweep import SweepFolder
from ablate.training.device import runtime
from ablate.training.device.ranks import Ranks

GATING = "arms: {relu: [activation=relu], swiglu: []}\ntune: none\nseeds: 3\n"


@pytest.fixture
def sweep(ablate, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.report.write.draw_all", lambda findings, curves: {"loss": b"a plot"})
    monkeypatch.setattr("ablate.study.pace.matrix_rate", lambda runtime, width: 1e11)
    trained = launch_with(monkeypatch, lambda spec: 2 + noise(spec) + 0.1 * spec.activation.gated)

    def run(*arguments, content=GATING, name="gating.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
        return ablate("sweep", tmp_path / name, *quick, *arguments)

    run.trained = trained
    return run


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def reports(out):
    return [strict_json(path.read_text()) for path in sorted(out.glob("sweeps/*/report.json"))]


@pytest.mark.thorough
def test_two_sweeps_that_start_together_each_print_their_own_verdict(quick, out, tmp_path):
    (tmp_path / "gating.yaml").write_text(GATING)
    norms = ["norm=layernorm", "norm=rmsnorm"]
    processes = [spawn("sweep", tmp_path / "gating.yaml", *quick, "seeds=2", norm) for norm in norms]
    printed = dict(zip(norms, map(finish, processes), strict=True))
    assert len(reports(out)) == 2
    for report in reports(out):
        norm = report["command"].split()[-1]
        assert report["answer"] in printed[norm].text
        runs = [out / "runs" / run["folder"] for arm in report["arms"] for run in arm["runs"]]
        assert all(norm in record(run)["overrides"] for run in runs)


@pytest.mark.parametrize(
    "other",
    [
        {"content": GATING.replace("activation=relu", "norm_placement=post"), "name": "b/gating.yaml"},
        {"content": GATING + "base: [norm=layernorm]"},
        {"content": GATING.replace("seeds: 3", "seeds: 2")},
        {"content": GATING + "margin: 0.5"},
    ],
    ids=["another file of that name", "another base", "fewer seeds", "another margin"],
)
def test_another_question_gets_another_folder_and_keeps_it(other, sweep, out):
    sweep()
    first = files_of(out / "sweeps/gating")
    for _ in range(2):
        assert sweep(**other).code == 0
    assert (len(reports(out)), files_of(out / "sweeps/gating")) == (2, first)


def test_multiruns_that_differ_only_in_their_primary_config(sweep, ablate, quick, out, tmp_path):
    for name in ("layernorm", "rmsnorm"):
        (tmp_path / f"{name}.yaml").write_text(f"defaults: [config, {{override norm: {name}}}, _self_]")
        assert ablate("-m", "-cd", tmp_path, "-cn", name, *quick, "activation=relu,gelu").code == 0
    assert len(reports(out)) == 2


def test_a_link_to_a_sweeps_folder_leads_to_its_runs(sweep, ablate, out, tmp_path):
    sweep()
    folder = out / "sweeps/gating"
    before = files_of(folder)
    (tmp_path / "latest").symlink_to(folder)
    folder.joinpath("report.json").unlink()
    assert "swiglu is worse than relu" in ablate("report", tmp_path / "latest").text
    assert files_of(folder) == before
    assert "6 finished" in ablate("status", tmp_path / "latest").text


@pytest.mark.parametrize(
    "harm",
    [
        lambda run: shutil.rmtree(run.parent),
        shutil.rmtree,
        lambda run: (run / "metrics.jsonl").unlink(),
        lambda run: (run / "run.json").write_text(""),
    ],
    ids=["all runs are gone", "one is gone", "its curves are gone", "its record is empty"],
)
def test_a_complete_report_outlives_its_runs(harm, sweep, ablate, out):
    sweep()
    before = files_of(out / "sweeps/gating")
    harm(run_folders(out)[0])
    result = ablate("report", out, "--json")
    assert (result.code, "is kept" in result.text) == (0, True), result.text
    assert json.loads(result.out) == json.loads(before["report.json"])
    assert files_of(out / "sweeps/gating") == before


def test_a_failure_among_added_seeds_keeps_the_report(sweep, out, monkeypatch):
    sweep()
    before = reports(out)
    monkeypatch.setattr("ablate.execute.executors.PoolExecutor.run", lambda self, jobs: {jobs[-1].hash: "planted"})
    result = sweep("seeds=4")
    assert (result.code, "runs failed" in result.text, reports(out)) == (1, True, before)


def test_a_read_only_folder_is_reported_on(sweep, ablate, out, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    sweep()
    monkeypatch.setattr("ablate.store.sweep.locked", refuse)
    result = ablate("report", out, "--json")
    assert (result.code, [json.loads(result.out)]) == (0, reports(out))


def test_a_multirun_that_grows_is_another_look_if_it_gave_a_verdict(sweep, ablate, quick, monkeypatch):
    launch_with(monkeypatch, lambda spec: 2 + noise(spec) + bowl(spec) + 0.1 * spec.activation.gated)
    command = ["-m", *quick, "activation=relu,swiglu", "model.ffn_ratio=3", "model.ffn_multiple=1"]
    rates = "optimizer.lr=4e-3,8e-3,1.6e-2"
    assert "another look" not in ablate(*command, "seed=0,1").text + ablate(*command, "seed=0,1,2").text
    assert "another look" not in ablate(*command, rates, "seed=0,1,2").text
    assert "judged before with seeds: 2" in ablate(*command, rates, "seed=0,1,2,3").text


def test_stale_runs_are_counted_in_the_plan_and_named_in_the_terminal(sweep, out, monkeypatch):
    sweep()
    monkeypatch.setitem(numerics.CHANGES, "activation=relu", ("its sign is right",))
    (out / "runs/unrelated-0123456789ab").mkdir()
    (out / "runs/unrelated-0123456789ab/run.json").touch()
    plan = json.loads(sweep("--dry-run", "--json").out)
    assert (plan["done"], plan["stale"]) == (3, 3)
    assert "3 runs: activation=relu has changed: its sign is right" in sweep("--dry-run").text
    assert "Stale runs were used, 3 in all" in sweep("stale=reuse").text
    assert "mixed_code" in reports(out)[0]["limit_kinds"]
    sweep()
    assert (len(sweep.trained), "mixed_code" in reports(out)[0]["limit_kinds"]) == (9, False)


def test_the_terminal_names_a_mix_of_precisions(sweep, ablate, out):
    sweep("train.precision=fp32")
    run = run_folders(out)[0]
    (run / "run.json").write_text(json.dumps(record(run) | {"precision": "bf16"}))
    assert "same precision (bf16 in 1, fp32 in 5)" in ablate("report", out).text


def on_a_machine(has_bf16):
    return patched(
        f"from torch import cpu; cpu._is_avx512_bf16_supported = cpu._is_amx_tile_supported = lambda: {has_bf16}"
    )


@pytest.mark.thorough
def test_a_sweep_keeps_its_precision_when_it_moves(quick, out, tmp_path):
    (tmp_path / "gating.yaml").write_text(GATING)
    command = ["sweep", tmp_path / "gating.yaml", *quick, "train.steps=2"]
    assert shell(*command, "seeds=1", command=on_a_machine(has_bf16=False)).code == 0
    # Another command has trained one of the runs that the sweep is about to want.
    assert shell(*quick, "train.steps=2", "seed=1", command=on_a_machine(has_bf16=True)).code == 0
    result = shell(*command, "seeds=2", command=on_a_machine(has_bf16=True))
    assert "is in bf16, where this sweep is in fp32" in result.text
    used = [out / "runs" / run["folder"] for arm in reports(out)[0]["arms"] for run in arm["runs"]]
    assert [record(run)["precision"] for run in used] == ["fp32"] * 4


def test_a_gpu_that_lacks_the_sweeps_precision_says_so(quick, out, monkeypatch):
    folder = SweepFolder(out)
    folder.agree_on_precision("bf16")
    job = job_for(*quick).in_sweep(folder, label="a", group="b", arm="c", stage="confirm")
    monkeypatch.setattr(runtime, "has_bf16", lambda device: False)
    with pytest.raises(UsageError, match="in bf16, which this GPU lacks"):
        runtime.choose_runtime(job, torch.device("cuda"), Ranks())


@pytest.mark.thorough
def test_a_rerun_clears_what_a_kill_left(quick, out):
    assert shell("-m", *quick).code == 0
    (run,), (folder,) = run_folders(out), out.glob("sweeps/*")
    drafts = [folder / ".report.md", run / ".run.json", run / "checkpoints/.step-4"]
    left = [draft.with_name(f"{draft.name}.99.ablate.partial") for draft in drafts]
    left.append(out / ".scratch/tmp99/mark")
    for path in left:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert shell("-m", *quick).code == 0
    assert [path for path in left if path.exists()] == []
