"""One job from start to end: claim its folder, then skip, resume or begin it, and record how it ended."""

import errno
import logging
import platform
import secrets
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import torch

from ablate.errors import Interrupted, RunFailed, UsageError
from ablate.model.cost import cost
from ablate.plugins import blame
from ablate.records.files import slug, write_text
from ablate.records.run import Cause, RunFolder, RunRecord
from ablate.records.store import Found, Store
from ablate.terminal import count
from ablate.tracking import OFFLINE_HINT, choose_mode, needs_hint
from ablate.train.checkpoints import Checkpoints
from ablate.train.job import Job, code_hash
from ablate.train.measuring import take_measures
from ablate.train.mirror import Mirror
from ablate.train.ranks import Ranks
from ablate.train.runtime import Runtime, check_memory, choose_device, choose_runtime
from ablate.train.session import Session
from ablate.version import __version__

log = logging.getLogger(__name__)


def run(job: Job, on_claim: Callable[[RunFolder], object] = lambda folder: None) -> Found:
    ranks = Ranks.from_environment()
    device = choose_device(job.spec.train.device, ranks)
    runtime = choose_runtime(job, device, ranks)
    check_memory(job, device, ranks)
    choose_mode(job.spec.wandb)
    with ranks.joined(device), ExitStack() as stack:
        folder, earlier = ranks.from_leader(lambda: stack.enter_context(_claimed(job, on_claim)))
        if earlier and earlier.done:
            if ranks.leads:
                log.info(f"Already {earlier.status}, so it is not trained again.")
            record = earlier
        else:
            before = earlier or (job.fork.record if job.fork and job.fork.keeps_runtime else None)
            runtime = runtime.as_before(before) if before else runtime
            record = new_record(job, runtime, ranks, earlier)
            with runtime.applied():
                _train(job, runtime, ranks, folder, record)
        if ranks.leads and job.unmeasured(record):
            take_measures(job, runtime, folder, record)
        if ranks.leads:
            log.info(f"{_outcome(record)}\nRun folder: {folder.path}")
        return folder, record


@contextmanager
def _claimed(job: Job, on_claim: Callable[[RunFolder], object]) -> Iterator[tuple[RunFolder, RunRecord | None]]:
    store = Store(job.spec.root)
    notice = job.stale_notice(store)
    with store.claim(job.hash, code_hash(), job.label, reuse_stale=job.spec.stale == "reuse") as folder:
        on_claim(folder)
        with _logging_to(folder):
            if notice:
                log.warning(notice)
            yield folder, folder.record() if folder.exists() else None


def _train(job: Job, runtime: Runtime, ranks: Ranks, folder: RunFolder, record: RunRecord) -> None:
    mirror = None
    try:
        if job.fork and ranks.leads:
            job.fork.begin(folder)
        history = ranks.from_leader(Checkpoints(folder).history)
        if ranks.leads:
            record.step = len(history)
            folder.write_config(job.spec.dump())
            if job.corpus.codec and job.corpus.codec.json:
                write_text(folder.tokenizer, job.corpus.codec.json)
            for name, plugin in zip(record.plugins, job.plugins, strict=True):
                write_text(folder.plugins / name, plugin.source)
            folder.write_record(record)
            mirror = Mirror(job, record, folder.path)
            _announce(job, runtime, record, mirror)
        Session(job, runtime, ranks, folder, record, mirror).train(history)
    except (Interrupted, KeyboardInterrupt, SystemExit):
        if not record.done:
            record.status = "interrupted"
        raise
    except Exception as error:
        log.debug(traceback.format_exc())
        record.status, (record.cause, record.error) = "failed", explain(error)
        if isinstance(error, UsageError):
            raise
        raise RunFailed(f"{record.error}\nThe log is {folder.log}") from error
    finally:
        if ranks.leads and not record.done:
            with suppress(OSError):  # on a full disk the record stays `running`, which reads as interrupted
                folder.write_record(record)
        if mirror:
            mirror.finish(record)


def explain(error: BaseException) -> tuple[Cause, str]:
    if isinstance(error, RunFailed) and error.__cause__:
        return explain(error.__cause__)
    if isinstance(error, UsageError):
        return "usage", str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "memory", "Out of GPU memory. A smaller train.micro_batch_size keeps the batch and the result."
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
    return RunRecord(
        status="running",
        label=earlier.label if earlier else job.label,
        hash=job.hash,
        code=earlier.code if earlier else code_hash(),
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
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "ablate": __version__,
        },
        data_hash=job.corpus.hash,
        val_hash=job.corpus.val_hash,
        val_tokens_per_byte=job.corpus.val_tokens / job.corpus.val_bytes if job.corpus.val_bytes else None,
        separator=job.corpus.separator,
        tokenizer_hash=job.corpus.tokenizer_hash,
        # Random, because wandb never takes the id of a deleted run again.
        wandb_id=earlier.wandb_id if earlier else secrets.token_hex(8),
        wandb_arm=job.spec.wandb.arm,
        parent=job.fork.parent if job.fork else None,
        init_hash=job.origin.hash if job.origin else None,
        plugins={f"{slug(Path(it.path).stem)}-{it.hash[:6]}.py": it.hash for it in job.plugins},
    )


def _announce(job: Job, runtime: Runtime, record: RunRecord, mirror: Mirror) -> None:
    spec, train = job.spec, job.spec.train
    tricks = [name for name, trick in spec.stability if trick is not None]
    parts = [f"{spec.norm_placement.kind}-norm", spec.norm.kind, spec.activation.kind]
    parts += [
        f"position {spec.position.kind}",
        spec.block.kind,
        spec.attention.kind,
        spec.pattern.kind,
        *tricks,
    ]
    amount = "drawn afresh" if job.corpus.task else f"{count(len(job.corpus.train))} tokens"
    where = f"{record.ranks} ranks ({train.parallel}) on " * (record.ranks > 1)
    log.info(
        f"run      {record.label}" + f", resuming after step {record.step}" * bool(record.step) + "\n"
        f"model    {', '.join(parts)}" + f", from {spec.init_from}" * bool(spec.init_from) + "\n"
        f"size     {spec.model.n_layers} layers of width {spec.model.d_model}, {count(record.params)} parameters "
        f"({count(record.params_non_embedding)} non-embedding)\n"
        f"data     {job.corpus.label.partition('=')[2]}, {amount}, "
        f"vocabulary {record.vocab_size:,}\n"
        f"budget   {train.steps} steps of {train.batch_size} x {train.seq_len} tokens: {record.epochs:.2g} epochs, "
        f"{record.tokens_per_param:.3g} tokens per parameter\n"
        f"runtime  {where}{runtime}\n"
        f"wandb    {OFFLINE_HINT.removeprefix('wandb is ') if needs_hint(spec.wandb) else mirror.where}"
    )
    if notice := epochs_notice(job):
        log.warning(notice)


def epochs_notice(job: Job) -> str | None:
    if job.epochs <= 1:
        return None
    return (
        f"Training takes {job.epochs:.2f} epochs of {job.corpus.label}. Past one epoch text repeats, and a "
        "comparison starts to measure regularisation. Use more data or fewer train.steps."
    )


def _outcome(record: RunRecord) -> str:
    if record.status == "diverged":
        how = (
            f"at step {record.step}" if record.divergence != "unigram" else "(it ended no better than a unigram model)"
        )
        return f"Diverged {how}. Its curves are kept, and `ablate diagnose` on its folder says what moved first."
    bits = "" if record.val_bits_per_byte is None else f", {record.val_bits_per_byte:.4f} bits per byte"
    accuracy = f", accuracy {record.measures['accuracy']:.3f}" if "accuracy" in record.measures else ""
    return f"Finished: val loss {record.val_loss:.4f}{bits}{accuracy}."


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
