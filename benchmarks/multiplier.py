"""How often an interval holds the true multiplier, on known curves: python benchmarks/multiplier.py [SWEEPS]"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from worlds import covers_the_multiplier, covers_the_prediction, scaling_sweep

NEAR, FAR = [100, 200, 400, 800], [40, 400, 4000]
CASES = {
    "worth, 5 seeds": (scaling_sweep(), "", {}),
    "worth, 3 seeds": (scaling_sweep(seeds=3), "", {}),
    "worth, 20 seeds": (scaling_sweep(seeds=20), "", {}),
    "worth 0.7, exponent 0.1": (scaling_sweep(), "", {"worth": 0.7, "exponent": 0.1}),
    "worth 1.8, exponent 0.6": (scaling_sweep(), "", {"worth": 1.8, "exponent": 0.6}),
    "three times the noise": (scaling_sweep(), "", {"noise": 0.032}),
    "four rungs, the second": (scaling_sweep(NEAR), "train.steps=200", {"growth": 1.2}),
    "four rungs, past the top": (scaling_sweep(NEAR), "train.steps=800", {"growth": 1.2}),
    "tenfold rungs, exponent 0.1": (scaling_sweep(FAR), "train.steps=400", {"exponent": 0.1}),
    "tenfold rungs, past the top": (scaling_sweep(FAR), "train.steps=4000", {"exponent": 0.1}),
    "two rungs, past the top": (scaling_sweep([100, 400]), "train.steps=400", {}),
    "worth, tuned": (scaling_sweep(tune="auto"), "", {"rate_drift": -0.3}),
    "worth, seeds: auto": (scaling_sweep(seeds="auto"), "", {}),
    "worth 1.03, seeds: auto": (scaling_sweep(seeds="auto"), "", {"worth": 1.03}),
}
PREDICTED = {
    "three rungs": scaling_sweep(NEAR[1:], predict={"large": ["train.steps=8000"]}),
    "four rungs": scaling_sweep(NEAR, predict={"large": ["train.steps=8000"]}),
}

if __name__ == "__main__":
    sweeps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for place, (name, (sweep, rung, world)) in enumerate(CASES.items()):
        seeds = range(place * sweeps, (place + 1) * sweeps)
        given = [found for seed in seeds if (found := covers_the_multiplier(seed, sweep, rung, **world)) is not None]
        print(f"{name:30} covers {statistics.mean(given):.1%}, and gives a multiplier in {len(given) / sweeps:.1%}")
    for name, sweep in PREDICTED.items():
        losses, gaps = zip(
            *(covers_the_prediction(seed, sweep, growth=1.2) for seed in range(sweeps // 2)), strict=True
        )
        print(f"predicted from {name:15} losses {statistics.mean(losses):.1%}, differences {statistics.mean(gaps):.1%}")
