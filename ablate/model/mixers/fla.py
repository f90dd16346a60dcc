"""The same recurrences by flash-linear-attention's kernels, which need a GPU."""

import functools
import importlib

import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.errors import UsageError
from ablate.model.mixers.scans import chunked

_FORGETS = -30.0  # a log decay that leaves nothing of the document before. Naming the boundaries would wait for the GPU
_TOLERANCE = 0.03  # of a tensor's norm


def fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor | None,
    documents: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """This takes what `scans.chunked` takes, and works in `dtype`."""
    if documents is not None:
        log_decay = torch.where(documents.diff(prepend=documents[:, :1])[..., None, None] > 0, _FORGETS, log_decay)
    q, k, v = (x.expand(-1, -1, v.shape[2], -1).to(dtype).contiguous() for x in (q, k, v))
    operators = importlib.import_module("fla.ops")
    if rate is None:
        mixed, _ = operators.chunk_simple_gla(q, k, v, g=log_decay[..., 0], scale=1.0)
    elif log_decay.shape[-1] == 1:
        mixed, _ = operators.chunk_gated_delta_rule(q, k, v, g=log_decay[..., 0], beta=rate, scale=1.0)
    else:
        mixed, _ = operators.chunk_kda(q, k, v, g=log_decay, beta=rate, scale=1.0)
    output: Tensor = mixed.float()
    return output


def check_fused(device: torch.device, precision: str, widths: tuple[int, int, int], has_rate: bool) -> None:
    """Refuse kernels that are missing, or that disagree with ours. `widths` are of a key, a value and a decay."""
    if device.type != "cuda" or precision == "fp32":
        raise UsageError("scan=fla needs a GPU, and bf16 or fp16. Use scan=torch.")
    try:
        importlib.import_module("fla.ops")
    except ImportError as error:
        raise UsageError(f"scan=fla needs flash-linear-attention ({error}): pip install -e '.[fla]'") from None
    gap = disagreement(device, torch.bfloat16 if precision == "bf16" else torch.float16, widths, has_rate)
    if not gap <= _TOLERANCE:
        raise UsageError(f"flash-linear-attention's kernel is {gap:.1%} away from the reference here. Use scan=torch.")


@functools.cache
def disagreement(device: torch.device, dtype: torch.dtype, widths: tuple[int, int, int], has_rate: bool) -> float:
    """The largest relative error among the output and the gradients, on rows of two documents."""
    generator = torch.Generator().manual_seed(0)
    (key, value, decay) = widths

    def drawn(*width: int) -> Tensor:
        return torch.randn(2, 200, 2, *width, generator=generator).to(device)

    q = F.normalize(drawn(key), dim=-1)
    k = F.normalize(drawn(key), dim=-1)
    v = drawn(value)
    log_decay = -0.1 * drawn(decay).abs()
    rate = drawn().sigmoid() if has_rate else None
    inputs = [x.requires_grad_() for x in (q, k, v, log_decay, rate) if x is not None]
    documents = (torch.arange(200, device=device) >= 77).long().expand(2, -1)
    upstream = drawn(value)
    outputs = fused(q, k, v, log_decay, rate, documents, dtype), chunked(q, k, v, log_decay, rate, documents, 64)[0]
    theirs, ours = ([output.detach(), *torch.autograd.grad(output, inputs, upstream)] for output in outputs)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(theirs, ours, strict=True)]).max())
