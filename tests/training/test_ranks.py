"""Two CPU ranks on gloo, against one process."""

import signal

import pytest
from support import TORCHRUN, finish, metrics, only_run, record, shell, spawn, steps_logged, wait_for


def assert_same_training(actual, expected):
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        ours, theirs = ([row.get(key, 0) for row in metrics(only_run(out))] for out in (actual, expected))
        assert ours == pytest.approx(theirs, rel=2e-3), key


@pytest.fixture
def command(quick):
    return [*quick, "train.precision=fp32", "preset=gemma2", "position=t5_relative", "train.steps=24"]


@pytest.mark.thorough
def test_fsdps_faster_exchanges_train_nearly_as_one_process_does(ablate, quick, out, tmp_path):
    command = [*quick, "train.precision=bf16", "model.n_layers=2", "train.micro_batch_size=2", "train.steps=4"]
    ablate(*command, f"output_dir={tmp_path / 'alone'}")
    result = shell(
        *command, "train.parallel=fsdp", "train.bf16_gather=true", "train.reduce_once=true", command=TORCHRUN
    )
    assert result.code == 0, result.text
    for key in ("train/loss", "train/grad_norm"):
        ours, theirs = ([row[key] for row in metrics(only_run(own))] for own in (out, tmp_path / "alone"))
        assert ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.thorough
def test_a_run_moves_between_one_process_and_two_ranks(parallel, ablate, command, out, tmp_path):
    ablate(*command, f"output_dir={tmp_path / 'alone'}")
    command += ["optimizer.lr=8e-3", "train.keep_checkpoints=all", "train.checkpoint_every=8"]
    spread = [*command, f"train.parallel={parallel}", "train.micro_batch_size=3", "train.activation_checkpointing=true"]

    def rewind(step):
        """As if the run had been killed after this checkpoint."""
        folder = only_run(out)
        for later in folder.glob("checkpoints/step-*"):
            if int(later.name[5:]) > step:
                later.rename(tmp_path / f"{step}-{later.name}")
        (folder / "run.json").write_text((folder / "run.json").read_text().replace('"finished"', '"running"'))

    ablate(*command)
    rewind(8)
    result = shell(*spread, "wandb.mode=offline", command=TORCHRUN)
    assert result.code == 0, result.text
    assert result.text.count("resuming after step 8") == 1
    assert record(only_run(out))["ranks"] == 2
    assert len(list(out.glob("runs/*/wandb/offline-run-*"))) == 1
    assert_same_training(out, tmp_path / "alone")
    rewind(16)
    assert "resuming after step 16" in ablate(*command).text
    assert_same_training(out, tmp_path / "alone")


@pytest.mark.thorough
def test_ranks_stop_together_at_a_checkpoint(command, out):
    process = spawn(*command, "train.steps=5000", "train.checkpoint_every=null", command=TORCHRUN)
    wait_for(lambda: steps_logged(out) > 2)
    process.send_signal(signal.SIGTERM)
    finish(process)
    folder = only_run(out)
    assert record(folder)["status"] == "interrupted"
    assert [path.name for path in folder.glob("checkpoints/*")] == [f"step-{len(metrics(folder)):08d}"]
