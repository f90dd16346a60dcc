"""The time and memory that reading 10,000 runs takes: python benchmarks/listing.py

One real run is copied with other seeds, learning rates, labels and hashes, so that no two configs are the same.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

RUNS = 10_000
READ = """
import resource, sys, time
began = time.perf_counter()
import ablate
frame = ablate.runs(sys.argv[1])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"{frame.shape[0]:,} runs by {frame.shape[1]} columns: {time.perf_counter() - began:.1f} s, {peak:.2f} GiB")
"""

with tempfile.TemporaryDirectory() as name:
    home, rng = Path(name), random.Random(0)
    train = [sys.executable, "-m", "ablate", "size=micro", "wandb.mode=disabled", f"output_dir={home / 'one'}"]
    subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
    (original,) = (home / "one" / "runs").iterdir()
    record, config = (
        json.loads((original / "run.json").read_text()),
        yaml.safe_load((original / "config.yaml").read_text()),
    )
    for index in range(RUNS):
        folder = home / "runs" / f"run_{index}-{index:012x}"
        folder.mkdir(parents=True)
        config |= {"seed": index, "label": f"run {index}"}
        config["optimizer"]["lr"], config["wandb"]["arm"] = rng.random(), f"arm {index // 10}"
        (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False))
        (folder / "run.json").write_text(json.dumps(record | {"seed": index, "hash": f"{index:012x}"}, indent=1))
    subprocess.run([sys.executable, "-c", READ, name], check=True)
