"""A report over 500 made-up runs of 10,000 steps, in 15 arms: python benchmarks/report.py [FOLDER]"""

import sys
import tempfile
from pathlib import Path

import pytest
from common import timed
from support import options
from synthetic import bowl, launch_with, noise

from ablate.cli import run

with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
    home = Path(sys.argv[1] if sys.argv[1:] else name)
    home.mkdir(exist_ok=True)
    factors = {"activation": options("activation"), "norm": options("norm")}
    (home / "large.yaml").write_text(f"one_factor: {factors}\nseeds: 29")
    launch_with(patch, lambda spec: 2 + noise(spec, 0.01) + bowl(spec) + 0.04 * (not spec.activation.gated))
    patch.setattr("ablate.study.driving.Driver.conclude", lambda self: self._save())
    run(["sweep", str(home / "large.yaml"), "size=micro", "train.steps=10000", f"output_dir={home}"])
    seconds, gib = timed("report", home)
    page = (home / "sweeps/large/report.html").stat().st_size
    print(f"{len(list(home.glob('runs/*')))} runs: {seconds:.1f} s, {gib:.2f} GiB, a page of {page / 1e6:.2f} MB")
