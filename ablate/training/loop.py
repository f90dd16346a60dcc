"""The training loop: a generator of step metrics, which everything else observes."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ablate.data.batches import training_batch, validation_set
from ablate.data.tasks import IGNORE, Batch
from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.model.kernels.base import Kernel
from ablate.model.transformer import Transformer
from ablate.records.run import Row
from ablate.spec import derive_seed
from ablate.training.loss import Loss
from ablate.training.loss_scale import LossScale, step_unless
from ablate.training.ranks import Ranks, accumulating, whole
from ablate.training.replay import Replay
from ablate.training.runtime import Runtime

Signals = dict[str, Tensor]


class Probe(Protocol):
    """Takes signals from within some steps, and leaves the training as it is."""

    def is_due(self, step: int) -> bool: ...

    def before_step(self, trainer: "Trainer") -> Signals: ...

    def around_update(self, model: Transformer, signals: Signals) -> AbstractContextManager[None]:
        """Adds to `signals` what the gradients and the update show."""


class Trainer:
    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks, probe: Probe) -> None:
        self.probe = probe
        self.spec, self.corpus, self.runtime, self.ranks = job.spec, job.corpus, runtime, ranks
        train = job.spec.train
        self.model = Transformer(job.architecture, runtime.kernel, job.spec.seed)
        if job.origin:
            job.origin.load_into(self.model)
        for module in self.model.modules():
            if isinstance(module, Kernel):
                module.prepare(train.seq_len, runtime.device)
        self.model.recompute_blocks = train.activation_checkpointing
        self.model.stream_dtype = torch.bfloat16 if train.bf16_stream else None
        self._bare_loss = Loss(self.model)
        if runtime.compile:
            self._bare_loss.compile_parts()
        self.loss = ranks.distribute(
            self._bare_loss, self.model.blocks, train, runtime.device, not job.architecture.is_static()
        )
        self.optimizers = job.spec.optimizer._built(self.model)
        self._check_optimizers()
        for group in self.groups:
            group["settings"] = {key: value for key, value in group.items() if key != "params"}
        self.micro_batch = runtime.micro_batch
        self.loss_scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        # A GPU's metrics are read one step late, so that it always has the next step queued.
        self.lag = int(runtime.device.type == "cuda")
        self._replay: Replay | None = None
        self._reported: list[str] = []

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _check_optimizers(self) -> None:
        held = Counter(parameter for group in self.groups for parameter in group["params"])
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and held[parameter] != 1:
                raise UsageError(
                    f"optimizer={self.spec.optimizer.kind} holds {name} {held[parameter]} times, not once."
                )

    def steps(self, first: int, needs_model_at: Callable[[int], bool] = lambda step: False) -> Iterator[Row]:
        """`needs_model_at` is asked after each step. Only where it says so is the model as that step left it."""
        train = self.spec.train
        queued = deque[Callable[[], Row]]()
        clock = time.perf_counter()
        for step in range(first, train.steps + 1):
            queued.append(self._begin(step))
            in_flight = 0 if needs_model_at(step) or step == train.steps else self.lag
            while len(queued) > in_flight:
                row, arrived = queued.popleft()(), time.perf_counter()
                yield row | {"perf/tokens_per_s": train.batch_size * train.seq_len / (arrived - clock)}
                # A step that is queued goes on while the row is logged, so that time is its own.
                clock = arrived if queued else time.perf_counter()

    def _begin(self, step: int) -> Callable[[], Row]:
        """Queue a step, and return the function that waits for its metrics."""
        train = self.spec.train
        lr = self.spec.optimizer.lr * self.spec.schedule.factor(step, train.steps)
        probing = self.probe.is_due(step)
        signals = self.probe.before_step(self) if probing else {}
        # Dropout follows the step too, so a checkpoint needs no generator state.
        torch.manual_seed(derive_seed(self.spec.seed, "dropout", step, self.ranks.rank))
        batch = training_batch(self.corpus, self.spec.seed, train.batch_of(step), train.batch_size, train.seq_len)
        loss, *reported = self.backward(batch)
        if self.loss_scale:
            self.loss_scale.unscale(self._gradients())
        with self.probe.around_update(self.model, signals) if probing else nullcontext():
            found = {"train/loss": loss, **self.update(lr)}
        found |= dict(zip(self._reported, reported, strict=True)) | signals
        values = torch.stack(list(found.values())).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if self.runtime.device.type == "cuda" else None

        def read() -> Row:
            if arrived is not None:
                arrived.synchronize()
            numbers = dict(zip(found, values.tolist(), strict=True))
            return {"step": step, "tokens": step * batch[0].size, "train/lr": lr, **numbers}

        return read

    @contextmanager
    def eval_mode(self, *, eager: bool) -> Iterator[None]:
        """Run the model as it is, with no dropout and no gradients."""
        stance = torch.compiler.set_stance("force_eager") if eager and self.runtime.compile else nullcontext()
        self.loss.eval()
        with torch.no_grad(), self.runtime.autocast(), stance:
            yield
        self.loss.train()

    def backward(self, batch: Batch) -> Tensor:
        """Accumulate the gradient of the batch's mean loss, and return that loss and what the parts report."""
        scored = int((batch[1] != IGNORE).sum())
        parts = self._my_share(batch)
        self._bare_loss.batch_scored, self._bare_loss.of_whole_batch = scored, self.ranks.sum
        if self._bare_loss.reports.needs_whole_batch and len(parts) > 1:
            sums = self._sums_of(parts)
            self._bare_loss.of_whole_batch = lambda of_this_pass: sums

        def of_part(tokens: Tensor, targets: Tensor) -> Tensor:
            with self.runtime.autocast():
                objective, nats = self.loss(tokens, targets)
            mean = objective * (self.ranks.size / scored)  # the ranks' gradients get averaged
            (mean * self.loss_scale.factor if self.loss_scale else mean).backward()
            self._reported = list(self._bare_loss.reported)
            return torch.stack([nats, *self._bare_loss.reported.values()])

        if self.runtime.cuda_graphs:
            self._replay = self._replay or Replay(of_part, self.model, *parts[0])
            return self._replay(*parts[0]) / scored
        total = torch.zeros((), device=self.runtime.device)
        for index, part in enumerate(parts, start=1):
            with accumulating(self.loss, self.spec.train, last=index == len(parts)):
                total = total + of_part(*part)
        return self.ranks.sum(total) / scored

    def _sums_of(self, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
        """A pass with no gradients over the whole batch, with the dropout that the real one will have."""
        devices = [self.runtime.device] if self.runtime.device.type == "cuda" else []
        with torch.no_grad(), self.runtime.autocast(), torch.random.fork_rng(devices):
            sums = [self.loss(tokens, targets, sums_only=True)[0] for tokens, targets in parts]
        return self.ranks.sum(torch.stack(sums).sum(0))

    def update(self, lr: float) -> Signals:
        """Clip and step. Returns the gradient norm before clipping, and in fp16 what the loss scale did."""
        norm = torch.nn.utils.get_total_norm(self._gradients(), foreach=True)
        found = {"train/grad_norm": whole(norm)}
        if self.spec.train.grad_clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), self.spec.train.grad_clip, norm, foreach=True)
        if self.loss_scale:
            found["train/loss_scale"] = self.loss_scale.factor.clone()
            found["train/skipped"] = self.loss_scale.skips(found["train/grad_norm"])
            self.loss_scale.adapt(found["train/skipped"])
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * (group["settings"]["lr"] / self.spec.optimizer.lr)
            if self.loss_scale:
                step_unless(found["train/skipped"], optimizer)
            else:
                optimizer.step()
            if self._replay is None:
                optimizer.zero_grad()
        self._bare_loss.reports.after_step()
        return found

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]

    def evaluate(self) -> Row:
        tokens, targets = validation_set(self.corpus, self.spec.train.seq_len)
        # Whole batches only, so that every rank makes the same calls on the same shapes.
        padding = ((0, -len(tokens) % (self.micro_batch * self.ranks.size)), (0, 0))
        padded = np.pad(tokens, padding), np.pad(targets, padding, constant_values=IGNORE)
        totals = torch.zeros(2, dtype=torch.float64, device=self.runtime.device)
        # On a CPU a second compilation would take longer than the evaluations do.
        with self.eval_mode(eager=self.runtime.device.type == "cpu"):
            for inputs, wanted in self._my_share(padded):
                totals[0] += self.loss(inputs, wanted)[1]
                if self.corpus.task:
                    totals[1] += (self.loss(inputs, None)[0].argmax(-1) == wanted).sum()
        (nats, right) = self.ranks.sum(totals).tolist()
        scored = int((targets != IGNORE).sum())
        return {
            **({"val/accuracy": right / scored} if self.corpus.task else {}),
            "val/loss": nats / scored,
            "val/bits_per_byte": nats / math.log(2) / self.corpus.val_bytes if self.corpus.val_bytes else None,
        }

    def _my_share(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """This rank's rows, in micro-batches on its device."""
        device, stacked = self.runtime.device, np.stack(batch)
        mine = torch.from_numpy(np.ascontiguousarray(np.split(stacked, self.ranks.size, axis=1)[self.ranks.rank]))
        tokens, targets = (mine.pin_memory() if device.type == "cuda" else mine).to(device, non_blocking=True)
        return list(zip(tokens.split(self.micro_batch), targets.split(self.micro_batch), strict=True))
