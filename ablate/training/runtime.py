"""What `auto` comes to on this machine, and whether the run fits on it."""

import ctypes
import importlib.util
import math
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ablate.errors import UsageError
from ablate.jobs.job import Job
from ablate.jobs.settings import DEVICES
from ablate.model.architecture import Architecture
from ablate.model.cost import cost
from ablate.model.kernels.choice import hardware_of
from ablate.records.run import RunRecord
from ablate.terminal import counted, warn_once
from ablate.training.ranks import Ranks

# On a CPU, compiling repays its time once a run has about this many FLOPs. See docs/performance.md.
_FLOPS_WORTH_COMPILING = 1e13
_CACHED_COMPILE = 0.14  # the share of that time that a run pays where another has compiled its graphs
# A step this small takes a fast GPU about as long as it takes Python to launch its kernels.
_FLOPS_BOUND_BY_LAUNCHES = 5e12
_GIB = 2**30


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    compile: bool
    kernel: str
    threads: int
    why_eager: str = ""
    cuda_graphs: bool = False

    def as_before(self, record: RunRecord) -> "Runtime":
        """A resumed run repeats its earlier choices where it can, since each of them changes the rounding."""
        if record.device != self.device.type:
            return self
        return replace(
            self,
            precision=record.precision,
            compile=record.compile,
            kernel=record.kernel,
            threads=record.threads,
            why_eager="as when the run began",
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16", cache_enabled=False)

    @contextmanager
    def applied(self) -> Iterator[None]:
        threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        torch.set_num_threads(self.threads)
        # Without this, compiled CPU code adds gradients up in an order that varies.
        torch.use_deterministic_algorithms(self.device.type == "cpu")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if self.device.type == "cpu":
            _keep_freed_memory()
        if self.compile:
            torch.compiler.reset()  # earlier runs in this process count against the recompile limit
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(deterministic)

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        capabilities: dict[str, object] = getattr(
            torch.cpu, "get_capabilities", dict
        )()  # older releases of torch lack it
        return str(capabilities.get("cpu_name") or platform.machine()).strip()

    def __str__(self) -> str:
        device = self.device_name
        if self.device.type == "cpu":
            device += f", {counted(self.threads, 'thread')}"
        how = "compiled" if self.compile else f"eager ({self.why_eager})"
        if self.cuda_graphs:
            how += ", CUDA graphs"
        return f"{self.device.type} ({device}), {self.precision}, {self.kernel} attention, {how}"

    def describe(self) -> dict[str, Any]:
        chosen = {key: getattr(self, key) for key in ("device_name", "precision", "compile", "kernel", "threads")}
        return {"runtime": str(self), "device": self.device.type, **chosen}

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def _keep_freed_memory() -> None:
    """glibc would hand a step's activations back to the system, and the next step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, _GIB)
        libc.mallopt(mmap_threshold, 32 * 2**20)  # the most that it takes


def choose_device(wanted: str, ranks: Ranks) -> torch.device:
    if not re.fullmatch(DEVICES, wanted):
        raise UsageError(f"The device {wanted!r} should be auto, cpu, cuda or cuda:N.")
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return torch.device("cpu")
    if ":" in wanted and ranks.size > 1:
        raise UsageError(f"train.device={wanted} names one GPU for {ranks.size} ranks. Use train.device=cuda.")
    index = int(wanted.partition(":")[2] or ranks.local_rank)
    if index >= gpus:
        raise UsageError(f"train.device={wanted} needs GPU {index}, and torch sees {gpus} GPUs.")
    return torch.device("cuda", index)


def choose_precision(wanted: str, device: torch.device) -> str:
    return wanted if wanted != "auto" else "bf16" if has_bf16(device) else "fp32"


def agreed_precision(job: Job) -> str | None:
    """What the job's sweep has made of `train.precision=auto`, if it has started."""
    return job.sweep.precision() if job.sweep and job.spec.train.precision == "auto" else None


def _sweeps_precision(job: Job, device: torch.device) -> str | None:
    precision = agreed_precision(job)
    if precision == "bf16" and not has_bf16(device):
        moved = f"This sweep's runs are in bf16, which this {'GPU' if device.type == 'cuda' else 'CPU'} lacks"
        remedy = "Go on where it began, or start it anew with train.precision=fp32."
        if device.type == "cuda":
            raise UsageError(f"{moved}, and a mix of precisions would enter its verdicts. {remedy}")
        warn_once([f"{moved}. It keeps that precision, which is emulated here and slow. {remedy}"])
    return precision


def runtime_for_inference(device: str, precision: str) -> Runtime:
    chosen = choose_device(device, Ranks())
    return Runtime(chosen, choose_precision(precision, chosen), False, "auto", torch.get_num_threads(), "inference")


def choose_runtime(job: Job, device: torch.device, ranks: Ranks) -> Runtime:
    train, cuda = job.spec.train, device.type == "cuda"
    train.check_ranks(ranks.size)
    precision = _sweeps_precision(job, device) or choose_precision(train.precision, device)
    obstacle = _compile_obstacle(cuda)
    if train.compile is True and obstacle:
        raise UsageError(f"train.compile=true cannot be met: {obstacle}.")
    if train.compile is False:
        obstacle = "train.compile=false"
    elif train.compile == "auto" and not cuda and not obstacle:
        share_of_compiling = _CACHED_COMPILE + (1 - _CACHED_COMPILE) / job.runs_alike
        short = cost(job.architecture).flops_per_token * train.tokens < _FLOPS_WORTH_COMPILING * share_of_compiling
        obstacle = "too short to repay compiling" if short else ""
    kernel = job.architecture.kernel(hardware_of(device, bf16=precision == "bf16"))
    no_graphs = _graphs_obstacle(job, cuda, ranks, kernel)
    if train.cuda_graphs is True and no_graphs:
        raise UsageError(f"train.cuda_graphs=true needs {no_graphs}.")
    graphs = train.cuda_graphs is True
    if train.cuda_graphs == "auto" and not no_graphs:
        graphs = cost(job.architecture).flops_per_token * train.batch_size * train.seq_len < _FLOPS_BOUND_BY_LAUNCHES
    return Runtime(device, precision, not obstacle, kernel, torch.get_num_threads(), obstacle, graphs)


def _graphs_obstacle(job: Job, cuda: bool, ranks: Ranks, kernel: str) -> str:
    train, shape = job.spec.train, job.spec.model
    if not cuda or ranks.size > 1 or train.micro_batch(1) < train.batch_size:
        return "one GPU, and the whole batch in one forward pass"
    if shape.dropout or getattr(job.spec.attention, "dropout", 0) or train.activation_checkpointing:
        return "a run with no dropout and no activation checkpointing"
    if job.plugins:
        return "a run with no plug-in, whose Python would run only once"
    if kernel == "flash4" or (kernel.startswith("flash") and shape.mask_documents):
        return "another kernel than flash-attn 4, or than any flash-attn with document masks"
    return ""


def matrix_rate(runtime: Runtime, width: int | None = None) -> float:
    """FLOP/s of a matrix product of this inner width, at the best of several tries."""
    dtype, cuda = torch.bfloat16 if runtime.precision == "bf16" else torch.float32, runtime.device.type == "cuda"
    rows, width = (16384, width or 4096) if cuda else (2048, width or 768)
    a, b = (torch.randn(shape, dtype=dtype, device=runtime.device) for shape in ((rows, width), (width, 4 * width)))
    best, deadline = math.inf, time.perf_counter() + 0.5
    while best == math.inf or time.perf_counter() < deadline:
        began = time.perf_counter()
        (a @ b)[0, 0].item()  # reading a value waits for a GPU
        best = min(best, time.perf_counter() - began)
    return 8 * rows * width * width / best


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _compile_obstacle(cuda: bool) -> str:
    if cuda:
        return "" if importlib.util.find_spec("triton") else "triton is not installed"
    compiler = os.environ.get("CXX", "clang++" if psutil.MACOS else "g++")
    return "" if shutil.which(compiler) else f"no C++ compiler ({compiler}) is installed"


def check_weights_fit(architecture: Architecture, device: torch.device, bytes_each: float) -> None:
    params, shape, cuda = cost(architecture).params, architecture.model, device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if cuda else host_memory()
    if params * bytes_each > memory:
        raise UsageError(
            f"The model is too large for memory: its {params:,} parameters need "
            f"{params * bytes_each / _GIB:,.1f} GiB, and the {'GPU' if cuda else 'machine'} has "
            f"{memory / _GIB:,.1f} GiB. Lower size, model.d_model={shape.d_model} or "
            f"model.n_layers={shape.n_layers}."
        )


def check_memory(job: Job, device: torch.device, ranks: Ranks) -> None:
    """Refuse what cannot fit even by a low estimate, before any of it is allocated."""
    train, shape = job.spec.train, job.spec.model
    bytes_each = 16 / (ranks.size if train.parallel == "fsdp" else 1)  # weight, gradient and two moments
    check_weights_fit(job.architecture, device, bytes_each)
    if device.type == "cuda":
        return  # a GPU that runs out raises an error, which the launcher answers; a host kills the process
    layers = 1 if train.activation_checkpointing else shape.n_layers
    per_token = 2 * layers * shape.d_model * (8 + 2 * shape.ffn_ratio) + 8 * job.architecture.vocab_size
    micro_batch = train.micro_batch(ranks.size)
    needed = bytes_each * cost(job.architecture).params + micro_batch * train.seq_len * per_token
    if needed > host_memory():
        raise UsageError(
            f"One forward pass is too large for memory: it needs at least {needed / _GIB:,.1f} GiB, and the "
            f"machine has {host_memory() / _GIB:,.1f} GiB. Lower train.micro_batch_size (now {micro_batch}), "
            "train.seq_len or size."
        )


def host_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(text)) if text.isdigit() else total
