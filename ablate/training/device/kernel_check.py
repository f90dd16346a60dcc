"""A fused attention kernel against the reference, outputs and gradients, before anything trains with it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.kernels.base import Scoring
from ablate.model.kernels.choice import KERNELS, hardware_of, usable_kernels
from ablate.model.kernels.flash import find_package, release_of
from ablate.model.masks import Causal, Chunk, Stride, Window
from ablate.model.positions import ScoreBias
from ablate.spec import digest
from ablate.store.files import Damaged, Stored
from ablate.training.device.devices import DTYPES, name_of
from ablate.version import __version__

_ROWS, _HEADS = 2, 4
_LENGTH = 320  # three blocks of keys, and 64 past a multiple of 128, where cuDNN has given NaN
_MASKS: dict[type[Causal], Causal] = {Causal: Causal(), Window: Window(70), Chunk: Chunk(96), Stride: Stride(14)}
_DOCUMENT_STARTS = ([50, 256], [128, 131, 200])
_TOLERANCES = {"fp32": 0.005, "bf16": 0.03, "fp16": 0.01}  # of each tensor's norm; one key too many gives 0.1


class Checked(Stored):
    """A check's outcome, in the user's cache."""

    disagreement: str | None


def checked_kernel(
    architecture: Architecture,
    device: torch.device,
    precision: str,
    wanted: str | None = None,
    length: int | None = None,
) -> tuple[str, list[str]]:
    """The first usable kernel that passes its check on this card, and a notice for each that did not."""
    wanted = wanted or architecture.wanted_kernel
    scorings = architecture.scorings()
    notices = list[str]()
    for name in usable_kernels(wanted, scorings, hardware_of(device, precision), length or architecture.seq_len):
        if device.type != "cuda" or name == "dense":
            return name, notices
        faults = (fault_of(name, scoring, device, precision) for scoring in dict.fromkeys(map(_for_checking, scorings)))
        if (fault := next(filter(None, faults), None)) is None:
            return name, notices
        notices.append(f"The {name} kernel is not used, since on the {name_of(device)} {fault}.")
    raise UsageError(f"attention.kernel={wanted} cannot be met. {' '.join(notices)} Use attention.kernel=auto.")


def fault_of(name: str, scoring: Scoring, device: torch.device, precision: str, *, anew: bool = False) -> str | None:
    """What is wrong with the kernel. An error may pass, as a lack of memory does, so it is never cached."""
    scoring = _for_checking(scoring)
    path = _cache_path(name, scoring, device, precision)
    if not anew:
        with suppress(OSError, Damaged, UsageError):
            return Checked.read(path).disagreement
    try:
        disagreement = _disagreement(name, scoring, device, precision)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails with {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    with suppress(OSError):  # with a read-only home, each run checks for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        Checked(disagreement=disagreement).write(path)
    return disagreement


def _for_checking(scoring: Scoring) -> Scoring:
    """The same features, at values that bite on a short sequence. Dropout has no reference to compare with."""
    return replace(
        scoring,
        scale=scoring.head_dim**-0.5,
        mask=_MASKS[type(scoring.mask)],
        cap=1.0 if scoring.cap else None,
        dropout=0.0,
        sinks=_HEADS if scoring.sinks else 0,
    )


def _cache_path(name: str, scoring: Scoring, device: torch.device, precision: str) -> Path:
    libraries = [str(torch.__version__), torch.backends.cudnn.version(), release_of("triton")]
    if name.startswith("flash"):
        libraries += [find_package(int(name[-1])).release, release_of("nvidia-cutlass-dsl")]
    key = digest(__version__, name_of(device), libraries, name, repr(scoring), precision)[:16]
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "ablate", "kernel-checks", f"{name}-{key}.json")


def _disagreement(name: str, scoring: Scoring, device: torch.device, precision: str) -> str | None:
    generator = torch.Generator().manual_seed(0)
    kv_heads = _HEADS // 2 if scoring.grouped else _HEADS
    shapes = [(_ROWS, _LENGTH, heads, scoring.head_dim) for heads in (_HEADS, kv_heads, kv_heads, _HEADS)]
    inputs = [torch.randn(shape, generator=generator).to(device, DTYPES[precision]) for shape in shapes]
    table_HT = torch.randn(_HEADS, _LENGTH, generator=generator).to(device)
    with torch.enable_grad():
        ours = dict(_results(name, scoring, inputs, table_HT))
        reference = dict(_results("dense", scoring, [tensor.float() for tensor in inputs], table_HT))
    for what, expected in reference.items():
        gap = (ours[what].float() - expected).norm().item()
        size = expected.norm().item()
        if not gap <= _TOLERANCES[precision] * size:
            return f"its {what} is {gap / size:.1%} away from the reference's"
    return None


def _results(name: str, scoring: Scoring, inputs: list[Tensor], table_HT: Tensor) -> Iterator[tuple[str, Tensor]]:
    q, k, v, upstream, table_HT = (tensor.detach().requires_grad_() for tensor in (*inputs, table_HT))
    kernel = KERNELS[name](scoring).to(q.device)
    kernel.prepare(_LENGTH, q.device)
    documents = None
    if scoring.documents:
        numbers_BT = torch.stack(
            [torch.bucketize(torch.arange(_LENGTH), torch.tensor(starts), right=True) for starts in _DOCUMENT_STARTS]
        )
        documents = kernel.describe_documents(numbers_BT.to(q.device))
    out = kernel(q, k, v, _bias(scoring, table_HT), documents)
    yield "output", out.detach()
    trained = {"queries": q, "keys": k, "values": v}
    if scoring.bias == "any":
        trained["bias"] = table_HT
    if kernel.sinks is not None:
        trained["sinks"] = kernel.sinks
    # On autograd's own thread, cuBLAS would take another workspace, and keep it for the whole run.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(out, list(trained.values()), upstream)
    yield from zip((f"gradient of the {what}" for what in trained), gradients, strict=True)


def _bias(scoring: Scoring, table_HT: Tensor) -> ScoreBias | None:
    if scoring.bias == "linear":
        return lambda head, query, key: (key - query) * torch.exp2(-2.0 - 2 * head)
    if scoring.bias == "any":
        return lambda head, query, key: table_HT[head, (query - key).clamp(0, _LENGTH - 1)]
    return None
