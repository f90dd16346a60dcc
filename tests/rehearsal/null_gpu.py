"""Run a command on a GPU whose kernels do nothing: python tests/rehearsal/null_gpu.py CARD COMMAND ...

torch's dispatch, autocast and allocator, SDPA's choice, graph capture, Inductor and Triton's check of shared memory
are real. No value and no time is. It needs a CUDA 13 build of torch and gcc, and no driver.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Card(NamedTuple):
    major: int
    minor: int
    shared_memory: int  # bytes, for one thread block
    multiprocessors: int
    memory_mib: int

    def __str__(self):
        return " ".join(map(str, [*self[:-1], self.memory_mib * 2**20]))


CARDS = {
    "v100": Card(7, 0, 98_304, 80, 16_100),
    "t4": Card(7, 5, 65_536, 40, 15_100),
    "a100": Card(8, 0, 166_912, 108, 40_400),
    "3090": Card(8, 6, 101_376, 82, 24_200),
    "h100": Card(9, 0, 232_448, 132, 81_000),
    "5090": Card(12, 0, 101_376, 170, 32_100),
}
MAKE_A_HANDLE = re.compile(
    r"cudaStreamCreateWith\w+|cudaEventCreate(WithFlags)?|cudaGraphInstantiateWithFlags"
    r"|cuModuleLoad(Data)?|cuModuleGetFunction|cublasCreate_v2|cublasLtCreate"
)
LAUNCH = re.compile(r"__cudaLaunchKernel|cuLaunchKernelEx|cudaGraphLaunch|cublas\w*([gG]emm|trsm)\w*|cublasLtMatmul")
LEFT_TO_THE_REAL_RUNTIME = {"cudaGetErrorString", "cudaGetErrorName", "cudaRuntimeGetVersion"}


def installed(package):
    return Path(importlib.util.find_spec(package).origin).parent


def entry_points():
    """Every CUDA function that torch links to, or that Triton's launchers could."""
    linked = subprocess.check_output(["nm", "-Du", *installed("torch").glob("lib/lib*.so")], text=True)
    names = set(re.findall(r" ((?:__cuda|cuda[A-Z]|cublas|cu[A-Z])\w+)", linked))
    header = (installed("triton") / "backends/nvidia/include/cuda.h").read_text()
    for name in re.findall(r"CUDAAPI (cu\w+)", header):
        names |= {name, f"{name}_v2"}
    return names - LEFT_TO_THE_REAL_RUNTIME


def build(folder):
    source = (HERE / "null_gpu.c").read_text()
    written = set(re.findall(r"^int (\w+)\(", source, re.MULTILINE))
    for name in sorted(entry_points() - written):
        acts_as = (
            "new_handle" if MAKE_A_HANDLE.fullmatch(name) else "count_launch" if LAUNCH.fullmatch(name) else "succeed"
        )
        source += f'int {name}() __attribute__((alias("{acts_as}")));\n'
    headers = [installed("torch").parent / "nvidia/cu13/include", installed("triton") / "backends/nvidia/include"]
    library = folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1,-Bsymbolic", "-o", library, "-xc", "-"]
    subprocess.run([*command, *(f"-I{path}" for path in headers)], input=source, text=True, check=True)
    return library


def environment(card, folder):
    """Its caches hold empty kernels and checks that passed on zeros, so they are never those of real runs."""
    caches = Path(os.environ.get("NULL_GPU_CACHE", folder))
    return {
        "NULL_GPU": str(CARDS[card]),
        "LD_PRELOAD": str(build(folder)),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "XDG_CACHE_HOME": str(caches / "home"),
    }


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in CARDS:
        sys.exit(f"{__doc__}\nThe cards are {', '.join(CARDS)}.")
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as name:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | environment(sys.argv[1], Path(name))))
