"""The training loop: a generator of step metrics, which everything else observes."""

import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ablate.data.batches import IGNORE, Batch, training_batch, validation_set
from ablate.model.kernels.base import Kernel
from ablate.model.kernels.choice import KERNELS
from ablate.model.transformer import Transformer
from ablate.records.run import Row
from ablate.spec import derive_seed
from ablate.train.job import Job
from ablate.train.loss import Objective
from ablate.train.ranks import Ranks, accumulating, whole
from ablate.train.runtime import Runtime


class Trainer:
    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks) -> None:
        self.spec, self.corpus, self.runtime, self.ranks = job.spec, job.corpus, runtime, ranks
        train = job.spec.train
        self.model = Transformer(job.architecture, runtime.kernel).initialize(job.spec.seed)
        for module in self.model.modules():
            if isinstance(module, Kernel):
                module.prepare(train.seq_len, runtime.device)
        self.model.recompute_blocks = train.activation_checkpointing
        objective = Objective(self.model)
        if runtime.compile:
            objective.compile_parts(whole_graphs=KERNELS[runtime.kernel].traceable)
        self.objective = ranks.distribute(objective, self.model.blocks, train.parallel, runtime.device)
        self.optimizers = job.spec.optimizer.build(self.model)
        self.micro_batch = train.micro_batch(ranks.size)

    def steps(self, first: int) -> Iterator[Row]:
        train = self.spec.train
        for step in range(first, train.steps + 1):
            began = time.perf_counter()
            lr = self.spec.optimizer.lr * self.spec.schedule.factor(step, train.steps)
            # Dropout follows the step too, so a checkpoint needs no generator state.
            torch.manual_seed(derive_seed(self.spec.seed, "dropout", step, self.ranks.rank))
            batch = training_batch(self.corpus, self.spec.seed, step, train.batch_size, train.seq_len)
            loss, grad_norm = self.backward(batch), self.update(lr)
            yield {
                "step": step,
                "tokens": step * batch[0].size,
                "train/loss": loss.item(),
                "train/grad_norm": grad_norm.item(),
                "train/lr": lr,
                "perf/tokens_per_s": batch[0].size / (time.perf_counter() - began),
            }

    def backward(self, batch: Batch) -> Tensor:
        """Accumulate the gradient of the batch's mean loss, and return that loss."""
        scored = int((batch[1] != IGNORE).sum())
        total = torch.zeros((), device=self.runtime.device)
        parts = self._my_share(batch)
        for index, (tokens, targets) in enumerate(parts, start=1):
            with accumulating(self.objective, last=index == len(parts)):
                with self.runtime.autocast():
                    objective, nats = self.objective(tokens, targets)
                (objective * (self.ranks.size / scored)).backward()  # the ranks' gradients get averaged
            total += nats
        return self.ranks.sum(total) / scored

    def update(self, lr: float) -> Tensor:
        """Clip and step. Returns the gradient norm before clipping."""
        parameters = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
        if self.spec.train.grad_clip is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.spec.train.grad_clip, norm, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        return whole(norm)

    @torch.no_grad()
    def evaluate(self) -> Row:
        tokens, targets = validation_set(self.corpus, self.spec.train.seq_len)
        # Whole batches only, so that every rank makes the same calls on the same shapes.
        padding = ((0, -len(tokens) % (self.micro_batch * self.ranks.size)), (0, 0))
        padded = np.pad(tokens, padding), np.pad(targets, padding, constant_values=IGNORE)
        total = torch.zeros((), dtype=torch.float64, device=self.runtime.device)
        self.objective.eval()
        # On a CPU a second compilation would take longer than the evaluations do.
        stance = "force_eager" if self.runtime.device.type == "cpu" else "default"
        with self.runtime.autocast(), torch.compiler.set_stance(stance):
            for part in self._my_share(padded):
                total += self.objective(*part)[1]
        self.objective.train()
        nats = self.ranks.sum(total).item()
        return {
            "val/loss": nats / int((targets != IGNORE).sum()),
            "val/bits_per_byte": nats / math.log(2) / self.corpus.val_bytes if self.corpus.val_bytes else None,
        }

    def _my_share(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """This rank's rows, in micro-batches on its device."""
        tokens, targets = (
            torch.from_numpy(np.ascontiguousarray(np.split(array, self.ranks.size)[self.ranks.rank]))
            .to(self.runtime.device)
            .split(self.micro_batch)
            for array in batch
        )
        return list(zip(tokens, targets, strict=True))
