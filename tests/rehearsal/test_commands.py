"""Whole commands, each in a process of its own. There is no NVML here, as under MIG."""

import json
import signal
import sys

from support import ROOT, finish, record, run_folders, shell, spawn, steps_logged, wait_for


def test_a_multirun_goes_through_the_pool_and_resumes(small, out):
    command = ["-m", *small, "activation=relu,swiglu", "seed=0,1", "train.steps=600", "measure=[decode,long_context]"]
    command.append("hydra.launcher.jobs_per_gpu=2")
    process = spawn(*command)
    wait_for(lambda: steps_logged(out) > 5 or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    stopped = finish(process)
    assert stopped.code == 128 + signal.SIGINT, stopped.text
    result = shell(*command)
    assert result.code == 0, result.text
    assert "2 at a time on GPU 0" in result.text
    assert [(record(run)["device"], record(run)["status"]) for run in run_folders(out)] == [("cuda", "finished")] * 4
    assert any("resuming after step" in (run / "train.log").read_text() for run in run_folders(out))


def test_python_sweeps_and_times_its_arms_after_it_has_used_cuda(small, out, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import torch, ablate

class Softsign(ablate.Activation, kind="softsign"):
    def build(self):
        return torch.nn.Softsign()

torch.ones(4, device="cuda")
lines = {[*map(str, small), "train.steps=8"]!r}
assert ablate.train(lines).status == "finished"
arms = {{"usual": [], "new": ["activation=softsign", "parametrization=mup"]}}
ablate.sweep({{"arms": arms, "tune": "none", "seeds": 2, "worth": True}}, lines)
""")
    result = shell(command=[sys.executable, tmp_path / "script.py"])
    assert result.code == 0, result.text
    assert {(record(run)["device"], record(run)["status"]) for run in run_folders(out)} == {("cuda", "finished")}
    (times,) = (times for run in run_folders(out) for times in record(run)["step_times"].values())
    assert len(times["own"]) == len(times["rival"]) > 1


def test_make_gpu_runs_from_end_to_end_and_leaves_the_docs_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("NULL_GPU_WITHOUT", "datasets wandb_workspaces x_transformers")
    docs = (ROOT / "docs/performance.md").read_text()
    script = [sys.executable, ROOT / "benchmarks/gpu.py"]
    refused = shell(command=script)
    assert (refused.code, "--rehearse" in refused.text) == (1, True)
    result = finish(spawn(f"--rehearse={tmp_path}", "everything", command=script), timeout=900)
    assert result.code == 0, result.text
    stored = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("figures/*/*.json")}
    assert sorted(stored) == ["activation", "decode", "options", "peers", "rate", "sweep", "tests"]
    assert {part["card"] for part in stored.values()} == {"null GPU"}
    assert stored["peers"]["figures"]["missing_peers"] == ["x-transformers"]
    assert "not measured" not in (tmp_path / "tables.md").read_text()
    assert (ROOT / "docs/performance.md").read_text() == docs
    again = shell(f"--rehearse={tmp_path}", "everything", command=script)
    assert again.text.count("is done already") == 7
