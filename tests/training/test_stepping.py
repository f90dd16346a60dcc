"""A run is an object that can be stepped, and owns no state of the process."""

import logging
import signal

import pytest
import torch
from support import curves, job_for, metrics, only_run, record

from ablate import load_plugin
from ablate.errors import RunFailed, UsageError
from ablate.execute.recording import open_training
from ablate.execute.run import run
from ablate.store.run import RunFolder
from ablate.training.device.ranks import Ranks
from ablate.training.device.runtime import choose_runtime

NOISY = ["model.dropout=0.1", "attention.dropout=0.1", "model.n_layers=2", "train.eval_every=3"]
# Draws random numbers where nothing has seeded the generator for it: as it is built, and in evaluation.
RESTLESS = """
import torch
import ablate

class Jitter(torch.nn.Module):
    def forward(self, x):
        return x.relu() + 0.1 * torch.randn_like(x)

class Restless(ablate.Activation, kind="restless"):
    def build(self):
        return Jitter()

class Lucky(ablate.Optimizer, kind="lucky"):
    def build(self, model):
        return torch.optim.SGD(self.groups(model), momentum=torch.rand(()).item())
"""


def runtime_of(job):
    return choose_runtime(job, torch.device("cpu"), Ranks())


def opened(job, path):
    path.mkdir(exist_ok=True)
    return open_training(job, RunFolder(path), runtime_of(job), Ranks())


def step_to_the_end(training):
    while not training.is_over:
        training.step()
    training.finish()


def state_of_the_process():
    logger = logging.getLogger("ablate")
    return {
        "random": torch.get_rng_state().tolist(),
        "interrupts": {signum: signal.getsignal(signum) for signum in signal.valid_signals()},
        "log": (list(logger.handlers), logger.level, list(logging.getLogger().handlers)),
        "threads": torch.get_num_threads(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "products": torch.get_float32_matmul_precision(),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "recompiles": torch._dynamo.config.recompile_limit,
    }


@pytest.fixture
def unusual_process():
    """Settings that a run would not choose, so that a run which leaves its own behind is seen."""
    logger = logging.getLogger("ablate")
    level = logger.level
    logger.setLevel(logging.WARNING)
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")
    logger.setLevel(level)


@pytest.mark.parametrize("other", ["seed=1 optimizer=muon train.steps=6", "activation=restless optimizer=lucky"])
def test_two_runs_in_turns_are_each_the_run_alone(other, quick, tmp_path, no_plugins):

    (tmp_path / "restless.py").write_text(RESTLESS)
    load_plugin(tmp_path / "restless.py")
    jobs = {"a": job_for(*quick, *NOISY), "b": job_for(*quick, *NOISY, *other.split())}
    alone = {name: run(job)[0] for name, job in jobs.items()}

    with (
        runtime_of(jobs["a"]).applied(),
        opened(jobs["a"], tmp_path / "a") as a,
        opened(jobs["b"], tmp_path / "b") as b,
    ):
        while not (a.is_over and b.is_over):
            for training in (a, b):
                torch.rand(3)  # the process has its own use for random numbers
                if not training.is_over:
                    training.step()
        a.finish()
        b.finish()
    for name, folder in alone.items():
        assert curves(tmp_path / name) == curves(folder.path)
        assert RunFolder(tmp_path / name).final_weights.read_bytes() == folder.final_weights.read_bytes()
    assert curves(tmp_path / "a") != curves(tmp_path / "b")


def test_a_run_touches_nothing_of_the_process(quick, tmp_path, unusual_process):
    job = job_for(*quick, *NOISY)
    before = state_of_the_process()
    with opened(job, tmp_path / "run") as training:
        for act in (training.step, training.evaluate, training.checkpoint, lambda: step_to_the_end(training)):
            act()
            assert state_of_the_process() == before
    assert state_of_the_process() == before


def test_the_owner_of_the_process_puts_back_what_it_sets(quick, unusual_process, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    job = job_for(*quick, *NOISY)
    before = state_of_the_process()
    assert run(job)[1].status == "finished"
    assert state_of_the_process() == before


@pytest.mark.parametrize(("lag", "saved"), [(0, 4), (1, 5)])
def test_a_checkpoint_on_demand_is_of_the_newest_row_and_resumes_exactly(lag, saved, quick, out, tmp_path):
    """With a lag of 1, as on a GPU, the fifth step has begun when the fourth's row comes."""
    job = job_for(*quick, *NOISY)
    run(job)
    with runtime_of(job).applied():
        with opened(job, tmp_path / "run") as training:
            training.trainer.lag = lag
            assert [training.step()["step"] for _ in range(4)] == [1, 2, 3, 4]
            training.checkpoint()
        assert RunFolder(tmp_path / "run").checkpoint_steps() == [saved]
        assert (record(tmp_path / "run")["status"], len(metrics(tmp_path / "run"))) == ("interrupted", saved)
        with opened(job, tmp_path / "run") as training:
            training.trainer.lag = lag
            step_to_the_end(training)
    assert curves(tmp_path / "run") == curves(only_run(out))


@pytest.mark.parametrize("lag", [0, 1])
def test_an_evaluation_on_demand_is_of_the_newest_row(lag, quick, out, tmp_path):
    run(job_for(*quick, *NOISY, "train.eval_every=1"))
    job = job_for(*quick, *NOISY)
    with runtime_of(job).applied(), opened(job, tmp_path / "run") as training:
        training.trainer.lag = lag
        training.step()
        loss = training.evaluate()["val/loss"]
        assert len(training.history) == 1 + lag
    assert loss == metrics(only_run(out))[lag]["val/loss"]


def test_a_failure_of_one_run_only_interrupts_the_other(quick, tmp_path):
    job = job_for(*quick)
    with pytest.raises(RunFailed, match="planted"), opened(job, tmp_path / "a"), opened(job, tmp_path / "b"):
        raise ArithmeticError("planted")
    assert [record(tmp_path / name)["status"] for name in "ab"] == ["interrupted", "failed"]


def test_a_run_ends_once_and_only_at_its_end(quick, tmp_path):
    job = job_for(*quick)
    with opened(job, tmp_path / "run") as training:
        with pytest.raises(RuntimeError, match="only 0 of 8 steps"):
            training.finish()
        step_to_the_end(training)
        with pytest.raises(RuntimeError, match="is over"):
            training.step()
    with pytest.raises(UsageError, match="has finished"), opened(job, tmp_path / "run"):
        pass
    assert record(tmp_path / "run")["status"] == "finished"
