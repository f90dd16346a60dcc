"""Whatever stops a run, the same command ends where an unbroken run does."""

import random
import resource
import signal
import time

import pytest
from support import (
    curves,
    finish,
    metrics,
    only_run,
    patched,
    pretend_bf16,
    read_offline_run,
    record,
    shell,
    spawn,
    steps_logged,
    wait_for,
)

from ablate.errors import Interrupted
from ablate.store.signs import Watch
from ablate.training.checkpoints import Checkpoints
from ablate.training.loop import Trainer


@pytest.fixture(scope="module")
def long(micro):
    noisy = ["model.dropout=0.1", "attention.dropout=0.1", "optimizer=muon", "model.n_layers=1"]
    return [*micro, *noisy, "train.steps=60", "train.checkpoint_every=4"]


@pytest.fixture(scope="module")
def unbroken(long, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert shell(*long, f"output_dir={out}").code == 0
    return curves(only_run(out))


@pytest.fixture
def stopped(ablate, long, out, monkeypatch):
    """The command of a run that stopped after step 18, with checkpoints of steps 8, 12 and 16."""
    steps = Trainer.steps

    def until_18(self, *arguments):
        yield from (row for _, row in zip(range(18), steps(self, *arguments), strict=False))
        raise Interrupted(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "steps", until_18)
        assert ablate(*long, f"output_dir={out}").code == 143
    assert checkpoint_steps(out) == [8, 12, 16]
    return [*long, f"output_dir={out}"]


def checkpoint_steps(out):
    return sorted(int(path.name[5:]) for path in only_run(out).glob("checkpoints/step-*"))


@pytest.mark.thorough
def test_sigkill_at_random_moments(long, unbroken, out):
    rng, command = random.Random(0), [*long, f"output_dir={out}", "wandb.mode=offline"]
    for step in sorted(rng.sample(range(1, 45), 3)):
        process = spawn(*command)
        wait_for(lambda step=step: steps_logged(out) > step)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        finish(process)
    result = shell(*command)
    assert result.code == 0, result.text
    folder = only_run(out)
    assert curves(folder) == unbroken
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{record(folder)['wandb_id']}.wandb"}
    assert read_offline_run(logs[-1]).history[-1]["step"] == 60
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_writes_a_checkpoint(signum, ablate, long, unbroken, out, monkeypatch):
    command, update, calls = [*long, f"output_dir={out}", "train.checkpoint_every=null"], Trainer.update, []

    def signalled_in_step_7(self, lr):
        calls.append(lr)
        if len(calls) == 7:
            signal.raise_signal(signum)
        return update(self, lr)

    monkeypatch.setattr(Trainer, "update", signalled_in_step_7)
    assert ablate(*command).code == 128 + signum
    assert (record(only_run(out))["status"], checkpoint_steps(out)) == ("interrupted", [7])
    assert "resuming after step 7" in ablate(*command).text
    assert curves(only_run(out)) == unbroken


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_truncated_newest_checkpoint(name, ablate, stopped, unbroken, out):
    path = only_run(out) / "checkpoints" / "step-00000016" / name
    path.write_bytes(path.read_bytes()[:-9])
    result = ablate(*stopped)
    assert "step-00000016 is damaged" in result.text
    assert "resuming after step 12" in result.text
    assert curves(only_run(out)) == unbroken


@pytest.mark.parametrize(("lines", "resumed"), [(18, 16), (16, 16), (14, 12)])
def test_a_torn_last_line(lines, resumed, ablate, stopped, unbroken, out):
    path = only_run(out) / "metrics.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines])[:-20])
    result = ablate(*stopped)
    assert f"line {lines} is torn" in result.text
    assert f"resuming after step {resumed}" in result.text
    assert curves(only_run(out)) == unbroken


@pytest.mark.thorough
def test_a_full_disk(ablate, stopped, unbroken, out):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (100_000, 100_000))"
    result = shell(*stopped, command=patched(limit))
    assert result.code == 1
    assert "The disk is full" in result.text
    assert "Traceback" not in result.text
    assert (record(only_run(out))["status"], checkpoint_steps(out)) == ("failed", [8, 12, 16])
    assert ablate(*stopped).code == 0
    assert curves(only_run(out)) == unbroken


def test_a_resume_keeps_its_precision_and_kernel(ablate, stopped, out, monkeypatch):
    before = record(only_run(out))
    pretend_bf16(monkeypatch, before["precision"] != "bf16")
    monkeypatch.setattr("ablate.training.device.runtime._FLOPS_WORTH_COMPILING", 0)
    monkeypatch.setattr("ablate.model.kernels.choice._by_speed", lambda *_: ["sdpa"])
    ablate(*stopped)
    after = record(only_run(out))
    assert after["status"] == "finished"
    assert all(after[key] == before[key] for key in ("precision", "kernel", "compile", "wandb_id"))


@pytest.mark.parametrize(("keep", "expected"), [("0", []), ("2", [6, 8]), ("all", [2, 4, 6, 8])])
def test_what_a_finished_run_keeps(keep, expected, ablate, quick, out):
    ablate(*quick, "train.checkpoint_every=2", f"train.keep_checkpoints={keep}")
    assert checkpoint_steps(out) == expected


def test_checkpoints_by_the_clock(ablate, quick, out):
    ablate(*quick, "train.checkpoint_every=null", "train.checkpoint_minutes=1e-9", "train.keep_checkpoints=all")
    assert checkpoint_steps(out) == [row["step"] for row in metrics(only_run(out))]


@pytest.mark.parametrize(("key", "value"), [("train/loss", 9.0), ("train/grad_norm", 50.0)])
def test_the_checkpoint_before_the_first_sign_outlives_newer_ones(key, value, tmp_path):
    from ablate.store.run import RunFolder

    watch, checkpoints = Watch(256), Checkpoints(RunFolder(tmp_path))
    for step in range(1, 101):
        healthy = {"step": step, "train/loss": 3 - step / 100, "train/grad_norm": 1.0}
        watch.see(healthy if step < 35 else healthy | {key: value})
        if step % 10 == 0:
            checkpoints.path(step).mkdir(parents=True)
            checkpoints.prune(0, step, watch.suspect_steps, finished=False)
    assert watch.left_running_mean == 35
    assert checkpoints.steps() == [30, 80, 90, 100]
