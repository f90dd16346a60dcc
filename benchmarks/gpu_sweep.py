"""How soon a sweep's later runs start, and how busy it keeps one GPU: python benchmarks/gpu_sweep.py"""

import statistics
import subprocess
import tempfile
import time

from common import ABLATE
from support import record, run_folders

QUERY = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]

with tempfile.TemporaryDirectory() as home:
    overrides = ["size=10m", "seed=0,1,2", "wandb.mode=offline", "hydra.launcher.devices=[0]", f"output_dir={home}"]
    sweep, busy = subprocess.Popen([*ABLATE, "-m", *overrides], stdout=subprocess.DEVNULL), []
    while sweep.poll() is None:
        statuses = [record(folder)["status"] for folder in run_folders(home)]
        if 0 < statuses.count("finished") < 3:  # from the end of the run that compiles
            busy.append(int(subprocess.check_output(QUERY)))
        time.sleep(0.2)
    print(
        "seconds to the end of the first step:", [round(record(it)["startup_seconds"], 1) for it in run_folders(home)]
    )
    print(f"busy during the second and third runs: {statistics.mean(busy):.0f}%")
