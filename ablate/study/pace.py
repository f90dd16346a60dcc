"""How long a sweep's runs take and how noisy they are, from stored runs of about their size."""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from ablate.jobs.job import Job
from ablate.model.cost import cost
from ablate.spec import key_of
from ablate.store.outputs import Store
from ablate.store.run import RunRecord
from ablate.store.scoring import OWN_TEXT
from ablate.study.noise import usual_paired_sd
from ablate.terminal import counted
from ablate.training.device.runtime import matrix_rate, runtime_for_inference

_UTILISATION = {"cpu": 0.5, "cuda": 0.3}  # of the matrix rate, until a run has been timed
_SECONDS_PER_RUN = 1.5


class Pace:
    """A device is one GPU or one CPU core, of this machine's kind."""

    trunk_steps = 0  # of the longest run, where shorter ones branch from it

    def __init__(self, job: Job, store: Store, devices: int | None) -> None:
        """`job` stands for the sweep's runs."""
        runtime = runtime_for_inference(job.spec.train.device, job.spec.train.precision)
        is_gpu = runtime.device.type == "cuda"
        self.devices = devices or (torch.cuda.device_count() if is_gpu else runtime.threads)
        self.where = counted(self.devices, "GPU" if is_gpu else "CPU core")
        flops = cost(job.architecture).flops_per_token
        self._params = cost(job.architecture).params_non_embedding
        self._similar = [
            record
            for record in store.readable_records()
            if record.status == "finished" and 0.5 < record.flops_per_token / flops < 2
        ]
        self._tokens, self._text = job.spec.train.tokens, job.scored_texts[OWN_TEXT]
        timed = [
            record.flops_per_token * record.tokens / record.seconds / (record.ranks if is_gpu else record.threads)
            for record in self._similar
            if record.device_name == runtime.device_name and record.seconds and not record.trunk
        ]
        if timed:
            self._flops_per_second = statistics.median(timed)
            self.basis = f"from {counted(len(timed), 'run')} of about this size"
        else:
            whole = matrix_rate(runtime, job.spec.model.d_model) * _UTILISATION[runtime.device.type]
            self._flops_per_second = whole if is_gpu else whole / runtime.threads
            self.basis = "from the speed of a matrix product; small or compiled models can take twice that"

    def seconds(self, job: Job) -> float:
        train = job.spec.train
        shared = job.spec.steps_before_cooldown if train.steps < self.trunk_steps else 0
        tokens = train.tokens * (1 - shared / train.steps)
        return cost(job.architecture).flops_per_token * tokens / self._flops_per_second + _SECONDS_PER_RUN

    def of_round(self, lengths: Iterable[float]) -> float:
        """The time for runs that start in this order, each on the first device that is free."""
        ends: list[float] = []
        for length in lengths:
            start = heapq.heappop(ends) if len(ends) == self.devices else 0.0
            heapq.heappush(ends, start + length)
        return max(ends, default=0.0)

    def paired_sd(self, given: float | None = None) -> tuple[float, str]:
        """The SD of a difference in loss between two arms on one seed, and where that figure is from."""
        groups: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for record in self._similar:
            scoring = record.scoring(OWN_TEXT, self._text)
            if scoring and scoring.loss and 0.5 < record.tokens / self._tokens < 2:
                groups[_apart_from_the_seed(record)].append(scoring.loss)
        repeated = [losses for losses in groups.values() if len(losses) > 1]
        if sum(len(losses) - 1 for losses in repeated) < 2:
            return (given, "as given") if given else (usual_paired_sd(self._params), "usual for this size")
        runs = counted(sum(map(len, repeated)), "stored run")
        return math.sqrt(2) * pooled_sd(repeated), f"from {runs} of about this size, without the gain from pairing"


def pooled_sd(groups: Sequence[Sequence[float]]) -> float:
    degrees = sum(len(group) - 1 for group in groups)
    return math.sqrt(sum(statistics.variance(group) * (len(group) - 1) for group in groups) / degrees)


def _apart_from_the_seed(record: RunRecord) -> tuple[str, ...]:
    return (str(record.params), *(line for line in record.overrides if key_of(line) != "seed"))
