"""Python imports this in every process on the null GPU. It leaves out the work that only a real kernel needs."""

import importlib.abc
import importlib.machinery
import os
import re
import sys


def stop_before_machine_code(compiler):
    """Triton knows a kernel's shared memory before LLVM and ptxas run, and they take most of its time."""

    def name_the_kernel(backend, llvm_ir, metadata, *rest):
        metadata["name"] = re.search(r"define ptx_kernel void @(\w+)", llvm_ir)[1]
        return "// no code"

    compiler.llvm.optimize_module = lambda *arguments, **keywords: None
    compiler.CUDABackend.make_ptx = name_the_kernel
    compiler.CUDABackend.make_cubin = lambda *arguments: b"no code"


def compile_one_candidate(config):
    config.triton.autotune_pointwise = False


AFTER_IMPORT = {
    "triton.backends.nvidia.compiler": stop_before_machine_code,
    "torch._inductor.config": compile_one_candidate,
}
# Packages that a test pretends are not installed.
for absent in os.environ.get("NULL_GPU_WITHOUT", "").split():
    sys.modules[absent] = None


class Patcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in AFTER_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher())
