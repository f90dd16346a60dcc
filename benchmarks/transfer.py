"""Where the best learning rate lies as a model widens and deepens: python benchmarks/transfer.py OUTPUT_DIR [AXIS]

Each size trains at rates an octave apart, on two seeds. The best rate is the lowest point of the curve that a
sweep's tuning fits to the mean losses. Runs that are stored already are not trained again.
"""

import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from ablate.method.tuning.fits import Observation
from ablate.method.tuning.rate_fit import RateFit
from ablate.store.outputs import Store

RATES = (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2)
SHARED = ["size=tiny", "train.seq_len=64", "train.steps=200", "train.eval_every=null", "train.probe_every=null"]
SHARED += ["train.compile=false", "train.precision=fp32", "wandb.mode=disabled", "seed=0,1"]
AXES = {
    "width": ("model.d_model", (32, 64, 128, 256), "mup", ["model.n_layers=2"]),
    "depth": ("model.n_layers", (2, 4, 8, 16), "completep", ["model.d_model=64"]),
}


def best_rates(output_dir, axis):
    key, sizes, parametrization, fixed = AXES[axis]
    swept = [f"parametrization={parametrization},standard", f"{key}={','.join(map(str, sizes))}"]
    swept.append(f"optimizer.lr={','.join(map(str, RATES))}")
    home = output_dir / axis
    command = [sys.executable, "-m", "ablate", "-m", *SHARED, *fixed, *swept, f"output_dir={home}"]
    subprocess.run(command, check=True, stdout=sys.stderr)

    losses = defaultdict(lambda: defaultdict(list))
    for folder in Store(home).folders():
        config = folder.config()
        place = config["parametrization"]["kind"], config["model"][key.removeprefix("model.")]
        losses[place][config["optimizer"]["lr"]].append(folder.record().objective)
    for name in (parametrization, "standard"):
        fits = [fit_to(losses[name, size]) for size in sizes]
        best = [fit.best[0][1] for fit in fits]
        for size, rate, fit in zip(sizes, best, fits, strict=True):
            edge = f" (the {fit.edge}est that was tried)" if fit.edge else ""
            print(f"{name:10} {key}={size:<4} best rate {rate:.2g}{edge}, loss {fit.lowest_loss:.3f}")
        print(f"{name:10} moves by a factor of {max(best) / min(best):.2f}")


def fit_to(by_rate):
    return RateFit([Observation(0, (("lr", rate),), statistics.mean(losses)) for rate, losses in by_rate.items()])


if __name__ == "__main__":
    for axis in sys.argv[2:] or AXES:
        best_rates(Path(sys.argv[1]), axis)
