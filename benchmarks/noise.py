"""Where the noise of a paired difference comes from, and what lowers it.

    python benchmarks/noise.py FOLDER [sources] [ideas] [more_ideas] [held_out]

Results are kept in FOLDER, so a stopped script goes on. docs/method.md has the figures.
"""

import json
import math
import multiprocessing
import statistics
import sys
from pathlib import Path

import common  # noqa: F401  (it puts the tests' helpers on the path)
import numpy as np
import torch
from support import job_for

from ablate.diagnose.probes import probed_trainer
from ablate.spec import derive_seed
from ablate.training.device.ranks import Ranks
from ablate.training.device.runtime import choose_runtime

SCALE = "size=tiny model.d_model=32 model.n_layers=2 model.n_heads=2 train.seq_len=64 train.probe_every=null"
CHOOSING = ["activation=relu", "norm_placement=post", "attention=mqa"]
CHOOSING_SEEDS = range(8)
OVERLAP = "init.by_position=true"
IDEAS = {
    "default": "",
    "linear decay to 0": "schedule=linear",
    "the same, at half the rate": "schedule=linear HALF",
    "the same, with overlapping init": f"schedule=linear {OVERLAP}",
    "the same, with Muon": f"schedule=linear {OVERLAP} optimizer=muon",
}
MORE_CHOOSING = [*CHOOSING, "block=parallel", "stability=qk_norm", "model.ffn_ratio=2"]
MORE_CHOOSING_SEEDS = range(6)
MORE_IDEAS = {  # each on top of linear decay and overlapping init
    "nothing more": "",
    "a small init": "init=gpt2",
    "a small init, with Muon": "init=gpt2 optimizer=muon",
    "a warmup of 40%": "schedule.warmup=0.4",
    "a weight decay of 1": "optimizer.weight_decay=1",
    "both of these": "schedule.warmup=0.4 optimizer.weight_decay=1",
    "twice the batch, for half the steps": "train.batch_size=32 train.steps=200",
    "twice the steps, at twice the cost": "train.steps=800",
}
# Fixed before any of them was trained.
HELD_OUT = [
    "activation=relu2",
    "position=alibi",
    "norm_placement=double",
    "model.tie_embeddings=true",
    "pattern=sliding",
]
HELD_OUT_SEEDS = range(200, 208)
RATES = (4e-3, 8e-3, 1.6e-2, 3.2e-2, 6.4e-2)


def train(case):
    """The validation loss of the last weights, of their running average, and of the last weights on other text."""
    folder, overrides, data_seed, with_extras = case
    torch.set_num_threads(1)
    lines = [*SCALE.split(), *overrides.split(), f"output_dir={folder}"]
    job = job_for(*lines)
    trainer = probed_trainer(job, choose_runtime(job, torch.device("cpu"), Ranks()), Ranks())
    if data_seed is not None:  # the weights are drawn by now, so this seed decides only the batches
        trainer.spec = job.spec.model_copy(update={"seed": derive_seed(data_seed)})
    average = torch.optim.swa_utils.AveragedModel(trainer.model) if with_extras else None
    for row in trainer.steps(1):
        if average and row["step"] > 0.9 * job.spec.train.steps:
            average.update_parameters(trainer.model)
    result = {"loss": trainer.evaluate()["val/loss"]}
    if average:
        trainer.validation = job_for(*lines, "data.val_bytes=1000000").corpus.validation
        result["all_text"] = trainer.evaluate()["val/loss"]
        trainer.validation = job.corpus.validation
        trainer.model.load_state_dict(average.module.state_dict())
        result["averaged"] = trainer.evaluate()["val/loss"]
    return result


class Lab:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "results.json"
        self.known = json.loads(self.file.read_text()) if self.file.exists() else {}
        job_for(*SCALE.split(), f"output_dir={folder}")  # prepares the data once

    def results(self, cases):
        """Each case is (overrides, the batches' own seed or None, whether to take the extra evaluations)."""
        missing = [case for case in dict.fromkeys(cases) if str(case) not in self.known]
        with multiprocessing.get_context("fork").Pool() as pool:
            for case, result in zip(missing, pool.imap(train, [(self.folder, *case) for case in missing]), strict=True):
                self.known[str(case)] = result
                self.file.write_text(json.dumps(self.known))
        return [self.known[str(case)] for case in cases]

    def tuned(self, recipe):
        """The recipe at the baseline's best rate, which all arms then share."""
        plain = recipe.replace(" HALF", "")
        losses = self.results([(f"{plain} optimizer.lr={lr} seed=1000000", None, False) for lr in RATES])
        best = min(zip(RATES, losses, strict=True), key=lambda pair: pair[1]["loss"])[0]
        return f"{plain} optimizer.lr={best / 2 if 'HALF' in recipe else best}"

    def differences(self, recipe, arm, seeds, key="loss", with_extras=False):
        """`seeds` are pairs: one for the weights, and one for the batches or None."""
        cases = [(f"{recipe} {name} seed={seed}", data, with_extras) for name in ("", arm) for seed, data in seeds]
        baseline, variant = np.reshape([result[key] for result in self.results(cases)], (2, -1))
        return variant - baseline


def rms(values):
    return math.sqrt(statistics.mean(value**2 for value in values))


def sources(lab):
    recipe, seeds = lab.tuned(""), [(seed, None) for seed in CHOOSING_SEEDS]
    varied = {
        "both": seeds,
        "the first weights alone": [(seed, 0) for seed in CHOOSING_SEEDS],
        "the order of the data alone": [(0, seed) for seed in CHOOSING_SEEDS],
    }
    for name, pairs in varied.items():
        spread = lab.differences(recipe, CHOOSING[0], pairs, with_extras=name == "both").std(ddof=1)
        print(f"paired SD with {name} varied: {spread:.4f}")
    on_both_texts = [
        lab.differences(recipe, arm, seeds, "loss", True) - lab.differences(recipe, arm, seeds, "all_text", True)
        for arm in CHOOSING
    ]
    print(f"scoring 64 KB in place of all the text: {rms(gap.std(ddof=1) for gap in on_both_texts):.4f}")
    lr = float(recipe.rpartition("=")[2])
    nudged = lab.differences(recipe, f"optimizer.lr={lr * 1.01}", seeds, with_extras=True)
    print(f"the same arm at a rate 1% higher: {nudged.std(ddof=1):.4f}", flush=True)


def show(name, all_differences):
    """Each arm's effect and paired SD, and the geometric means of the SDs and of the ratios."""
    ratios = [abs(gaps.mean()) / gaps.std(ddof=1) for gaps in all_differences]
    pairs = "  ".join(f"{gaps.mean():+.4f} / {gaps.std(ddof=1):.4f}" for gaps in all_differences)
    spread = statistics.geometric_mean(gaps.std(ddof=1) for gaps in all_differences)
    print(f"{name:44}{pairs}  SD {spread:.4f}  ratio {statistics.geometric_mean(ratios):.2f}", flush=True)


def ideas(lab):
    seeds = [(seed, None) for seed in CHOOSING_SEEDS]
    for name, recipe in IDEAS.items():
        tuned = lab.tuned(recipe)
        keys = {"loss": name}
        if not recipe:
            keys |= {"averaged": "averaging the last tenth's weights", "all_text": "scoring all the text"}
        for key, title in keys.items():
            show(title, [lab.differences(tuned, arm, seeds, key, with_extras=not recipe) for arm in CHOOSING])


def more_ideas(lab):
    seeds = [(seed, None) for seed in MORE_CHOOSING_SEEDS]
    recipes = {"default": ""} | {
        name: f"schedule=linear {OVERLAP} {overrides}" for name, overrides in MORE_IDEAS.items()
    }
    for name, recipe in recipes.items():
        tuned = lab.tuned(recipe)
        show(name, [lab.differences(tuned, arm, seeds) for arm in MORE_CHOOSING])
        baseline = lab.results([(f"{tuned}  seed={seed}", None, False) for seed, _ in seeds])
        print(f"    the baseline ends at {statistics.mean(run['loss'] for run in baseline):.3f}: {tuned}", flush=True)


def held_out(lab):
    seeds = [(seed, None) for seed in HELD_OUT_SEEDS]
    for recipe in ("recipe=standard", "recipe=quiet"):
        show(recipe, [lab.differences(lab.tuned(recipe), arm, seeds) for arm in HELD_OUT])


if __name__ == "__main__":
    laboratory = Lab(Path(sys.argv[1]).absolute())
    for study in (ideas, more_ideas, sources, held_out):
        if study.__name__ in sys.argv or len(sys.argv) == 2:
            study(laboratory)
