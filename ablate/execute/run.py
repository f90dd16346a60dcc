"""One job from start to end: claim its folder, then skip, resume or begin it, and record how it ended."""

import errno
import gc
import logging
import platform
import secrets
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ablate.errors import Interrupted, RunFailed, UsageError
from ablate.execute.announcing import announce, outcome
from ablate.execute.standing import Standing, look_up, recorded_less
from ablate.jobs.job import Job
from ablate.jobs.numerics import changes_since
from ablate.measures.probes import probed_trainer
from ablate.measures.taking import take_measures, unmeasured
from ablate.model.cost import cost
from ablate.paths import user_path
from ablate.plugins import blame
from ablate.records.files import slug, write_text
from ablate.records.numerics import EarlierNumerics
from ablate.records.run import Cause, Row, RunFolder, RunRecord
from ablate.records.store import Found, Store
from ablate.spec import digest
from ablate.tracking.connection import choose_mode, destination
from ablate.tracking.mirror import Mirror, mirror_curves
from ablate.training.checkpoints import Checkpoints
from ablate.training.devices import choose_device, choose_precision
from ablate.training.ranks import Ranks
from ablate.training.runtime import Runtime, as_before, choose_runtime
from ablate.training.session import Session
from ablate.version import __version__

log = logging.getLogger(__name__)


def run(job: Job) -> Found:
    """After running out of GPU memory it goes on with half the micro-batch. Several ranks cannot agree on that."""
    while True:
        folders: list[RunFolder] = []
        try:
            return attempt(job, folders.append)
        except RunFailed as failure:
            is_alone = Ranks.from_environment().size == 1
            smaller = (
                is_alone and explain(failure)[0] == "memory" and with_half_the_micro_batch(job, folders[0].record())
            )
            if not smaller:
                raise
        job = smaller
        log.warning(f"Out of GPU memory. {retrying_with(job)}")
        gc.collect()  # the failed attempt's tensors
        torch.cuda.empty_cache()


def with_half_the_micro_batch(job: Job, record: RunRecord) -> Job | None:
    if not record.micro_batch or record.micro_batch == 1:
        return None
    train = job.spec.train.model_copy(update={"micro_batch_size": (record.micro_batch + 1) // 2})
    return replace(job, spec=job.spec.model_copy(update={"train": train}))


def retrying_with(job: Job) -> str:
    return f"Retrying with train.micro_batch_size={job.spec.train.micro_batch_size} and the same batch."


def attempt(job: Job, on_claim: Callable[[RunFolder], object]) -> Found:
    ranks = Ranks.from_environment()
    device = choose_device(job.spec.train.device, ranks)
    if job.sweep and job.spec.train.precision == "auto":
        job.sweep.agree_on_precision(choose_precision("auto", device))
    runtime = choose_runtime(job, device, ranks)
    choose_mode(job.spec.wandb)
    with ranks.joined(device), ExitStack() as stack:
        folder, standing = ranks.from_leader(lambda: stack.enter_context(_claimed(job, on_claim)))
        earlier = standing.found[1] if standing.found else None
        if earlier and earlier.done:
            record = earlier
            if ranks.leads:
                _say_already_done(job, folder, record)
        else:
            before = earlier or (job.fork.record if job.fork and job.fork.keeps_runtime else None)
            runtime = as_before(job, runtime, ranks, before) if before else runtime
            record = new_record(job, runtime, ranks, earlier)
            if standing.passed_over and standing.lacks:
                record.repeats = standing.passed_over.path.name
            with runtime.applied():
                _train(job, runtime, ranks, folder, record, earlier)
        if ranks.leads and unmeasured(job, record):
            mirror_curves(job, folder, record, take_measures(job, runtime, folder, record))
        if ranks.leads:
            log.info(f"{outcome(record)}\nRun folder: {folder.path}")
        return folder, record


@contextmanager
def _claimed(job: Job, on_claim: Callable[[RunFolder], object]) -> Iterator[tuple[RunFolder, Standing]]:
    store = Store(job.spec.root)
    with store.claim(job.hash):
        standing = look_up(job, store)
        folder = standing.found[0] if standing.found else store.new_folder(job.hash, job.code, job.label)
        on_claim(folder)
        with _logging_to(folder):
            if standing.notice:
                log.warning(standing.notice)
            yield folder, standing


def _say_already_done(job: Job, folder: RunFolder, record: RunRecord) -> None:
    log.info(f"Already {record.status}, so it is not trained again.")
    if choose_mode(job.spec.wandb) != "disabled" and not (folder.path / "wandb").exists():
        log.warning("It was trained with wandb disabled, so wandb lacks it. Use `ablate sync --include-disabled`.")


def _train(
    job: Job, runtime: Runtime, ranks: Ranks, folder: RunFolder, record: RunRecord, earlier: RunRecord | None
) -> None:
    mirror = None
    history: list[Row] = []
    try:
        if job.fork and ranks.leads:
            job.fork.begin(folder)
        history = ranks.from_leader(Checkpoints(folder).history)
        if ranks.leads:
            record.step = len(history)
            if earlier:
                _note_resuming(job, folder, record, earlier)
            _write_inputs(job, folder, record)
            mirror = Mirror.of(job, record, folder.path, history)
            announce(job, runtime, record, mirror.where)
        on_row = mirror.log if mirror else lambda row: None
        Session(job, runtime, ranks, folder, record, on_row).train(probed_trainer, history)
    except (Interrupted, KeyboardInterrupt, SystemExit):
        if not record.done:
            record.status = "interrupted"
        raise
    except Exception as error:
        log.debug(traceback.format_exc())
        failure = error if history else _blaming_plugins(job, error)
        record.status = "failed"
        (record.cause, record.error) = explain(failure)
        if isinstance(failure, UsageError):
            raise failure from None
        raise RunFailed(f"{record.error}\nThe log is {folder.log}") from error
    finally:
        if ranks.leads and not record.done:
            with suppress(OSError):  # on a full disk the record stays `running`, which reads as interrupted
                folder.write_record(record)
        if mirror:
            mirror.finish(record)


def _note_resuming(job: Job, folder: RunFolder, record: RunRecord, earlier: RunRecord) -> None:
    """Settle which numerics the steps so far were trained with. With no step kept, the run starts clean."""
    kept_before = [old for old in earlier.earlier_numerics if old.until_step < record.step]
    replayed = [old for old in earlier.earlier_numerics if old.until_step >= record.step]
    if record.step and replayed:  # it goes back to a checkpoint from before its last change of numerics
        kept_before.append(replayed[0].model_copy(update={"until_step": record.step}))
    elif record.step and changes_since(job.spec, earlier):
        kept_before.append(EarlierNumerics(until_step=record.step, code=earlier.code, numerics=earlier.numerics))
    record.earlier_numerics, record.numerics, record.code = kept_before, job.numerics, job.code
    if kept_before:
        record.code = digest([old.code for old in kept_before], job.code)[:12]
    if record.step and (settings := recorded_less(job, folder)):
        log.warning(f"The first {record.step} steps were trained with {', '.join(settings)}, and recorded less.")


def _write_inputs(job: Job, folder: RunFolder, record: RunRecord) -> None:
    folder.write_config(job.spec.dump())
    if job.corpus.codec and job.corpus.codec.json:
        write_text(folder.tokenizer, job.corpus.codec.json)
    if job.origin and (special_tokens := job.origin.special_tokens()):
        special_tokens.write_into(folder.path)
    for name, plugin in zip(record.plugins, job.plugins, strict=True):
        write_text(folder.plugins / name, plugin.source)
        for module in plugin.modules:
            write_text(folder.plugins / module.relative_path, module.source)
    folder.write_record(record)


def _blaming_plugins(job: Job, error: Exception) -> Exception:
    """A module that a plug-in built can fail with no line of the plug-in on the stack. Trying again would not help."""
    cause, message = explain(error)
    if cause != "crash" or not job.plugins or isinstance(error, OSError):
        return error
    files = ", ".join(plugin.path for plugin in job.plugins)
    return UsageError(f"The first step failed, in a model with parts from {files}: {message}")


def explain(error: BaseException) -> tuple[Cause, str]:
    if isinstance(error, RunFailed) and error.__cause__:
        return explain(error.__cause__)
    if isinstance(error, UsageError):
        return "usage", str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "memory", (
            "Out of GPU memory. A smaller train.micro_batch_size, train.activation_checkpointing=true and "
            "train.parallel=fsdp each keep the batch and the result."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            "disk",
            f"The disk is full ({error}). Earlier checkpoints are whole: make room and run it again.",
        )
    if blamed := blame(error):
        return "usage", blamed
    return "crash", f"{type(error).__name__}: {error}".strip()


def new_record(job: Job, runtime: Runtime, ranks: Ranks, earlier: RunRecord | None) -> RunRecord:
    costs, train = cost(job.architecture), job.spec.train
    wandb_mode = choose_mode(job.spec.wandb)
    project, entity = (None, None) if wandb_mode == "disabled" else destination(job.spec.wandb)
    trunk = earlier.trunk if earlier else None
    if job.fork and job.fork.is_of_trunk:
        trunk = job.fork.parent
    return RunRecord(
        status="running",
        label=earlier.label if earlier else job.label,
        hash=job.hash,
        code=earlier.code if earlier else job.code,
        numerics=earlier.numerics if earlier else job.numerics,
        earlier_numerics=earlier.earlier_numerics if earlier else [],
        repeats=earlier.repeats if earlier else None,
        overrides=list(job.overrides),
        seed=job.spec.seed,
        steps=train.steps,
        **asdict(costs),
        vocab_size=job.architecture.vocab_size,
        tokens=train.tokens,
        epochs=job.epochs,
        tokens_per_param=train.tokens / costs.params,
        seconds=earlier.seconds if earlier else 0.0,
        device=runtime.device.type,
        device_name=runtime.device_name,
        precision=runtime.precision,
        compile=runtime.compile,
        kernel=runtime.kernel,
        threads=runtime.threads,
        ranks=ranks.size,
        micro_batch=runtime.micro_batch,
        notices=list(dict.fromkeys([*(earlier.notices if earlier else []), *runtime.notices])),
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "ablate": __version__,
        },
        data_hash=job.corpus.hash,
        val_hash=job.corpus.val_hash,
        val_tokens_per_byte=job.corpus.val_tokens_per_byte,
        separator=job.corpus.separator,
        tokenizer_hash=job.corpus.tokenizer_hash,
        # Random, because wandb never takes the id of a deleted run again.
        wandb_id=earlier.wandb_id if earlier else secrets.token_hex(8),
        wandb_arm=job.spec.wandb.arm,
        wandb_mode=wandb_mode,
        wandb_project=project,
        wandb_entity=entity,
        parent=job.fork.parent if job.fork and not job.fork.is_of_trunk else None,
        trunk=trunk,
        init_hash=job.origin.hash if job.origin else None,
        init_folder=user_path(job.origin.name).resolve().name if job.origin and job.origin.is_run else None,
        plugins={f"{slug(Path(plugin.path).stem)}-{plugin.hash[:6]}.py": plugin.hash for plugin in job.plugins},
    )


@contextmanager
def _logging_to(folder: RunFolder) -> Iterator[None]:
    handler = logging.FileHandler(folder.log, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("ablate")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
