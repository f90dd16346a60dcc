"""Run folders with chosen losses, written without training."""

import json
import math
import random

from hydra.core.utils import JobReturn, JobStatus

from ablate.records.store import Store
from ablate.train.job import code_hash
from ablate.train.ranks import Ranks
from ablate.train.run import new_record
from ablate.train.runtime import choose_device, choose_runtime


def write_run(job, loss, **fields):
    """A run that falls to `loss`, or diverges halfway if that is None."""
    steps, rng = job.spec.train.steps, random.Random(job.hash)
    record = new_record(job, choose_runtime(job, choose_device("cpu", Ranks()), Ranks()), Ranks(), None)
    record.status, record.step = ("diverged", steps // 2) if loss is None else ("finished", steps)
    record.val_loss, record.initial_loss, record.tokens_per_s, record.seconds = loss, 5.5, 1e4, 1.0
    record.val_bits_per_byte = loss and record.val_tokens_per_byte and loss * record.val_tokens_per_byte / math.log(2)
    rows = []
    for step in range(1, record.step + 1):
        level = (loss or 3) + 3 * (step**-0.5 - steps**-0.5)
        row = {"step": step, "tokens": step * job.spec.train.tokens // steps, "train/loss": rng.gauss(level, 0.02)}
        row |= {"train/grad_norm": rng.lognormvariate(0, 0.2), "train/lr": 1e-3, "perf/tokens_per_s": 1e4}
        row |= {"val/loss": level} if step % max(1, steps // 4) == 0 else {}
        rows.append(row | ({"train/loss": None} if loss is None and step == record.step else {}))
    with Store(job.spec.root).claim(job.hash, code_hash(), job.label, reuse_stale=False) as folder:
        (folder.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        folder.write_config(job.spec.dump())
        folder.write_record(record.model_copy(update=fields))


def launch_with(monkeypatch, loss_of, measures_of=lambda spec: {}):
    """Replace training by `loss_of(spec)`, which may also raise. Returns the specs that get trained."""
    trained = []

    def launch(planner, fields, job_overrides):
        results = []
        for job in map(planner.job, job_overrides):
            results.append(JobReturn(status=JobStatus.COMPLETED))
            if not job.is_done(Store(job.spec.root)):
                trained.append(job.spec)
                try:
                    write_run(job, loss_of(job.spec), measures=measures_of(job.spec))
                except RuntimeError as error:
                    results[-1] = JobReturn(status=JobStatus.FAILED, _return_value=error)
        return results

    monkeypatch.setattr("ablate.sweep.launch.launch", launch)
    return trained


def noise(spec, sd=0.002):
    """Mostly shared by the arms of a seed, as in real paired runs."""
    return random.Random(spec.seed).gauss(0, 0.02) + random.Random(str(spec.numerics())).gauss(0, sd)


def bowl(spec, best=8e-3):
    return 0.05 * math.log2(spec.optimizer.lr / best) ** 2
