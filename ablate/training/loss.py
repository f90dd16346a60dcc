"""The loss of a forward pass.

Shapes: B batch, T positions, N = B * T tokens, D width, V vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.data.tasks import IGNORE
from ablate.model.objectives import Outputs
from ablate.model.stability import softcap
from ablate.model.transformer import Transformer
from ablate.training.reports import AUX_LOSS, Reports

# The most logits that exist at once: a GiB of fp32 on a GPU, and what a CPU's cache holds.
_MOST_LOGITS = {"cuda": 2**28, "cpu": 2**23}
# Compiled, a GPU holds no fp32 copies of them. Each chunk adds up the head's whole gradient, so fewer are faster.
_MOST_COMPILED_LOGITS = {"cuda": 2**29}
_LEAST_ROWS = 256  # or adding up the weight's gradient would cost more than computing it


def rows_at_once(tokens: int, vocab_size: int, device: torch.device, compiled: bool) -> int:
    """How many of a micro-batch's tokens are scored together."""
    most = _MOST_LOGITS | (_MOST_COMPILED_LOGITS if compiled else {})
    rows = max(_LEAST_ROWS, most[device.type] // vocab_size)
    if rows >= tokens:
        return tokens
    return 1 << (rows.bit_length() - 1)  # the power of two at or below it


class Loss(nn.Module):
    """Sums over the scored tokens, so that micro-batches and ranks add up to exactly one batch."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model
        z_loss = model.architecture.stability.z_loss
        self.z_weight = z_loss.weight if z_loss else 0.0
        self.score, self.score_chunk = self._score, _chunk_with_gradients
        self._is_compiled = False
        self.reports = Reports(model)
        # Where a pass is only a part of the batch: the batch's scored tokens, and its sums, given this pass's.
        self.batch_scored: int | None = None
        self.of_whole_batch: Callable[[Tensor], Tensor] = lambda sums: sums
        self.reported: dict[str, Tensor] = {}  # by the last forward pass, as sums over its scored tokens

    def compile_parts(self) -> None:
        """Blocks compile one by one, so that equal blocks compile once whatever the depth."""
        whole = self.model.architecture.is_static()  # `ablate check` warns of a part that breaks the graph
        self._is_compiled = True
        for block in self.model.blocks:
            block.compile(fullgraph=self.model.kernel.is_traceable() and whole, dynamic=False)
        self.score = torch.compile(self._score, fullgraph=whole, dynamic=False)
        self.score_chunk = torch.compile(_chunk_with_gradients, fullgraph=True, dynamic=False)

    def forward(self, tokens_BT: Tensor, targets_BT: Tensor | None, sums_only: bool = False) -> tuple[Tensor, ...]:
        """What to differentiate, and the next token's cross-entropy alone, which is what is reported.

        With no targets, the logits before any cap. With `sums_only`, the modules' `batch_sums`. A sharded model has
        all its weights only within this call.
        """
        if self.training:
            self.reports.begin()
        x_BTD = self.model.stream(tokens_BT, after_block=self.reports.after_block if self.training else None)
        if targets_BT is None:
            return (self.model.uncapped_logits(x_BTD),)
        next_token_loss, nats = self._sums(x_BTD.flatten(0, 1), targets_BT.flatten())
        if not self.training:
            return next_token_loss, nats
        documents = self.model.documents(tokens_BT)
        outputs = Outputs(x_BTD, tokens_BT, targets_BT, documents, next_token_loss, self._loss_of, self.model.logits)
        objective = self.model.objective(outputs)
        self.reports.after_model()
        if sums_only:
            return (self.reports.own_sums(),)
        return self._with_reports(objective, targets_BT, nats), nats

    def _with_reports(self, objective: Tensor, targets_BT: Tensor, like: Tensor) -> Tensor:
        self.reported = {}
        if self.reports.is_empty():
            return objective
        scored = (targets_BT != IGNORE).sum()
        parts = 1.0 if self.batch_scored is None else self.batch_scored / scored.clamp(min=1)
        means = self.reports.finish(like, self.of_whole_batch, parts)
        if means:
            sums = torch.stack(list(means.values())).detach() * scored
            self.reported = dict(zip(means, sums, strict=True))
        return objective + means[AUX_LOSS] * scored if AUX_LOSS in means else objective

    def _loss_of(self, x_BTD: Tensor, targets_BT: Tensor) -> Tensor:
        return self._sums(x_BTD.flatten(0, -2), targets_BT.flatten())[0]

    def _sums(self, x_ND: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows_at_once(len(targets_N), self.model.architecture.vocab_size, x_ND.device, self._is_compiled)
        if rows == len(targets_N):
            return self.score(x_ND, targets_N)
        if not torch.is_grad_enabled():
            parts = map(self.score, x_ND.split(rows), targets_N.split(rows))
            objective, nats = torch.stack([torch.stack(part) for part in parts]).sum(0)
            return objective, nats
        settings = self.model.architecture.vocab_size, self.model.logit_cap, self.z_weight
        chunked: Callable[..., tuple[Tensor, Tensor]] = _Chunked.apply
        return chunked(
            self.model.head_input(x_ND), *self.model.padded_head(), targets_N, rows, self.score_chunk, settings
        )

    def _score(self, x_ND: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        logits_NV = self.model.logits(x_ND)
        nats = F.cross_entropy(logits_NV, targets_N, ignore_index=IGNORE, reduction="sum")
        if not self.z_weight:
            return nats, nats.detach()
        squares = logits_NV.logsumexp(-1).square() * (targets_N != IGNORE)
        return nats + self.z_weight * squares.sum(), nats.detach()


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        x_ND: Tensor,
        weight_VD: Tensor,
        bias_V: Tensor | None,
        targets_N: Tensor,
        rows: int,
        score: Callable[..., tuple[Tensor, Tensor]],
        settings: tuple[int, float | None, float],
    ) -> tuple[Tensor, Tensor]:
        device = x_ND.device.type
        low_VD = weight_VD.detach().to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None)
        d_weight = torch.zeros_like(weight_VD)
        d_bias = None if bias_V is None else torch.zeros_like(bias_V)
        head = low_VD, None if bias_V is None else bias_V.detach(), d_weight, d_bias
        parts = [
            score(x, y, *head, *settings) for x, y in zip(x_ND.detach().split(rows), targets_N.split(rows), strict=True)
        ]
        ctx.save_for_backward(torch.cat([d_x for _, d_x in parts]), d_weight, d_bias)
        objective, nats = (total.clone() for total in torch.stack([sums for sums, _ in parts]).sum(0))
        ctx.mark_non_differentiable(nats)
        return objective, nats

    @staticmethod
    def backward(ctx: Any, d_objective: Tensor, d_nats: Tensor) -> tuple[Tensor | None, ...]:
        return (*(None if saved is None else saved * d_objective for saved in ctx.saved_tensors), *[None] * 4)


def _chunk_with_gradients(
    x_ND: Tensor,
    targets_N: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    d_weight_VD: Tensor,
    d_bias_V: Tensor | None,
    vocab_size: int,
    cap: float | None,
    z_weight: float,
) -> tuple[Tensor, Tensor]:
    """Adds to the head's gradients, and returns the two sums and the gradient of x."""
    ids_V = torch.arange(len(weight_VD), device=x_ND.device)
    scored_N1 = (targets_N != IGNORE)[:, None]
    capped_NV = softcap(F.linear(x_ND, weight_VD, bias_V).float(), cap)
    logits_NV = capped_NV if len(ids_V) == vocab_size else capped_NV.masked_fill(ids_V >= vocab_size, -torch.inf)
    # Compiled, log_softmax finds the maximum and the sum in one pass over the logits, and logsumexp takes two.
    log_p_NV = logits_NV.log_softmax(-1)
    targets_N1 = targets_N.clamp(min=0)[:, None]
    log_p_N1 = log_p_NV.gather(1, targets_N1)
    log_z_N1 = logits_NV.gather(1, targets_N1) - log_p_N1
    nats = -(log_p_N1 * scored_N1).sum()
    objective = nats + z_weight * (log_z_N1.square() * scored_N1).sum()
    d_NV = log_p_NV.exp() * (1 + 2 * z_weight * log_z_N1) - (ids_V == targets_N[:, None]).float()
    if cap is not None:
        d_NV = d_NV * (1 - (capped_NV / cap).square())
    d_NV = (d_NV * scored_N1).type_as(weight_VD)
    d_weight_VD += d_NV.T @ x_ND
    if d_bias_V is not None:
        d_bias_V += d_NV.sum(0, dtype=torch.float32)
    return torch.stack([objective, nats]), (d_NV @ weight_VD).type_as(x_ND)
