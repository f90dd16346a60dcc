"""How a run that has ended went: whether it learned anything, and its first sign of trouble."""

from collections.abc import Sequence

from ablate.data.batches import training_batch
from ablate.data.surprise import is_unusual
from ablate.data.tasks import Batch
from ablate.jobs.job import Job
from ablate.records.run import Row, RunRecord
from ablate.records.signs import Event, find_events, first_sign

# A run has had its chance to beat a unigram model after this many steps, whose rates add up to this much.
_ENOUGH_STEPS, _ENOUGH_RATE = 100, 0.05
_NO_BETTER = 0.99  # of the unigram's loss, which is itself an estimate


def learned_nothing(history: Sequence[Row], unigram_loss: float | None) -> bool:
    """Whether a run that stayed finite ended no better than token frequencies, when it should have."""
    if unigram_loss is None or history[-1]["val/loss"] < _NO_BETTER * unigram_loss:
        return False
    return len(history) >= _ENOUGH_STEPS and sum(row["train/lr"] for row in history) >= _ENOUGH_RATE


def first_sign_of(job: Job, record: RunRecord, history: Sequence[Row]) -> Event | None:
    train = job.spec.train
    has_met_an_ordinary_batch = False

    def batch_at(step: int) -> Batch:
        return training_batch(job.corpus, job.spec.seed, train.batch_of(step), train.batch_size, train.seq_len)

    def odd_batch(step: int) -> bool:
        nonlocal has_met_an_ordinary_batch
        if not has_met_an_ordinary_batch:  # after which no spike can be the first sign, and reading batches is slow
            has_met_an_ordinary_batch = not is_unusual(batch_at, step, job.corpus.vocab_size)
        return not has_met_an_ordinary_batch

    return first_sign(find_events(record, history, odd_batch))
