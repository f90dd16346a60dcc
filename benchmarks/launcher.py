"""The launcher's figures: python benchmarks/launcher.py [overhead] [compile] [scale] [kills]"""

import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import ABLATE, timed
from support import curves, patched, record, run_folders

MICRO = ["size=micro", "train.device=cpu", "wandb.mode=offline"]


def overhead(home: Path) -> None:
    """One-step runs, one at a time, so that nearly all of the time is overhead."""
    timed(*MICRO, "train.steps=2", f"output_dir={home}")  # prepares the data
    seconds, _ = timed(
        "-m", *MICRO, "train.steps=1", "seed=range(20)", "hydra.launcher.cpu_jobs=1", f"output_dir={home}"
    )
    print(f"overhead: {seconds / 20:.2f} s for each of 20 runs, with imports, wandb and the report")


def compile(home: Path) -> None:
    """Four runs that differ in seed and rate, from an empty compile cache."""
    count = "import ablate.execute.run as r; from torch._dynamo.utils import counters; t = r._train\n"
    count += "r._train = lambda *a: (t(*a), r.log.info(f\"misses={counters['inductor']['fxgraph_cache_miss']};\"))"
    overrides = ["-m", *MICRO, "train.compile=true", "seed=0,1", "optimizer.lr=1e-3,2e-3", f"output_dir={home}"]
    timed(*overrides, command=patched(count), env={"TORCHINDUCTOR_CACHE_DIR": str(home / "inductor")})
    logs = [(folder / "train.log").read_text() for folder in run_folders(home)]
    print("compile: graphs compiled by each run:", sorted(log.split("misses=")[1].split(";")[0] for log in logs))


def scale(home: Path) -> None:
    stop = "import ablate.execute.pool as p, os; p.Pool.drain = lambda self: os._exit(0)"
    groups = ["activation=glob(*,exclude=[elu,selu,clamped_swiglu])", "norm=glob(*,exclude=dyt)"]
    groups.append("position=rope,alibi,none,learned,p_rope")
    for name, axes in {
        "10 architectures x 100 seeds": [groups[0], "seed=range(100)"],
        "1,000 architectures": [*groups, "pattern=full,sliding,chunked,strided,alternating"],
    }.items():
        seconds, gib = timed("-m", *MICRO, *axes, f"output_dir={home / 'planned'}", command=patched(stop))
        print(f"planning {name}: {seconds:.1f} s, {gib:.2f} GiB")

    from support import job_for
    from synthetic import write_run

    for seed in range(1000):
        write_run(job_for(*MICRO, f"seed={seed}", f"output_dir={home / 'written'}"), 2.0)
    print(f"status of 1,000 runs: {timed('status', home / 'written')[0]:.2f} s")


def kills(home: Path) -> None:
    """SIGKILL to a worker, or to the launcher with all its workers, at seeded random moments."""
    sweep = ["-m", *MICRO, "seed=range(6)", "train.steps=300", "model.dropout=0.1", "train.checkpoint_every=7"]
    sweep += ["hydra.launcher.retries=1000", "hydra.launcher.cpu_jobs=2"]
    timed(*sweep, f"output_dir={home / 'unbroken'}")
    rng, killed, code = random.Random(0), {"workers": 0, "launchers": 0}, None
    while code != 0:
        launcher = subprocess.Popen([*ABLATE, *sweep, f"output_dir={home / 'killed'}"], stdout=-3, stderr=-3)
        while (code := launcher.poll()) is None:
            time.sleep(rng.uniform(0, 1.2))
            with suppress(psutil.NoSuchProcess):
                workers = [child for child in psutil.Process(launcher.pid).children() if "python" in child.name()]
                victims = [rng.choice(workers)] if workers else []
                if workers and rng.random() < 0.1:
                    victims = workers
                    launcher.kill()
                    killed["launchers"] += 1
                for victim in victims:
                    os.kill(victim.pid, 9)
                    killed["workers"] += 1
    expected, actual = ({f.name: curves(f) for f in run_folders(home / name)} for name in ("unbroken", "killed"))
    finished = {folder.name for folder in run_folders(home / "killed") if record(folder)["status"] == "finished"}
    changed = sum(actual[name] != expected[name] for name in finished)
    print(f"kills: {killed}; of {len(expected)} runs {len(set(expected) - finished)} lost, {changed} changed")


if __name__ == "__main__":
    for measure in (overhead, compile, scale, kills):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as name:
                measure(Path(name))
