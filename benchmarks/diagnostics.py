"""What the default diagnostics add to a step: python benchmarks/diagnostics.py [OVERRIDES]"""

import sys

from ablate.bench.throughput import ours, setting
from ablate.config.composer import Composer
from ablate.config.planner import Planner
from ablate.measures.timing import speed_ratio


def main():
    with setting(Planner(Composer.bundled()), [*sys.argv[1:], "wandb.mode=offline"], None) as chosen:
        (job, runtime), (bare, _) = chosen.job(), chosen.job("train.probe_every=null")
        with (
            runtime.applied(),
            ours("on", job, runtime, chosen.scratch) as on,
            ours("off", bare, runtime, chosen.scratch) as off,
        ):
            for _ in range(30):
                for contender in (on, off):  # one period at a time, so that each sample has one probe
                    contender.samples.append(contender.time(job.spec.train.probe_every))
    print(f"{runtime}: {speed_ratio(off, on) - 1:+.1%}")


if __name__ == "__main__":
    main()
