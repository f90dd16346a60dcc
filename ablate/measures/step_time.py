"""How long a run's training step takes beside its baseline's, in turns on one device."""

from dataclasses import replace

from ablate.jobs.job import Job
from ablate.measures.probes import probed_trainer
from ablate.measures.timing import Contender, race
from ablate.model.kernels.compiler import many_recompiles
from ablate.records.run import StepTimes
from ablate.training.ranks import Ranks
from ablate.training.runtime import Runtime, choose_runtime

_ENDLESS = 10**9
_ROUNDS = 9
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 10.0  # for each of the two
_SHARE_OF_THE_RUN = 0.1


def time_steps(job: Job, rival: Job, runtime: Runtime, run_seconds: float) -> StepTimes:
    """Both are compiled if the run was, so that the difference is the architecture's alone."""
    runtimes = [_on_one_device(contender, runtime) for contender in (job, rival)]
    with runtimes[0].applied(), many_recompiles():
        ours, theirs = map(_contender, (job, rival), runtimes)
        race([ours, theirs], max(_LEAST_SECONDS, min(_MOST_SECONDS, _SHARE_OF_THE_RUN * run_seconds)), _ROUNDS)
    return StepTimes(device_name=runtime.device_name, own=ours.samples, rival=theirs.samples)


def _on_one_device(job: Job, like: Runtime) -> Runtime:
    train = job.spec.train.model_copy(update={"compile": like.compile})
    alone = replace(job, spec=job.spec.model_copy(update={"train": train}))
    return choose_runtime(alone, like.device, Ranks())


def _contender(job: Job, runtime: Runtime) -> Contender:
    train = job.spec.train.model_copy(update={"steps": _ENDLESS, "probe_every": None})
    endless = replace(job, spec=job.spec.model_copy(update={"train": train}), origin=None)
    steps = probed_trainer(endless, runtime, Ranks()).steps(1)
    return Contender(job.label, lambda: next(steps), runtime.device, train.batch_size * train.seq_len)
