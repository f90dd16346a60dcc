"""A CPU that says it has bf16, or lacks it, whatever it really has. `pytest --auto-precision` runs the suite on one."""

import importlib.abc
import importlib.machinery
import os
import sys

VARIABLE = "TESTS_AUTO_PRECISION"


def pretend():
    """Change torch's answers, at once if it is imported and otherwise when it is: many commands never import it."""
    if "torch.cpu" in sys.modules:
        _change_answers(sys.modules["torch.cpu"])
    else:
        sys.meta_path.insert(0, _AfterImport())


def _change_answers(cpu):
    # Never a false yes for AVX-512: torch's compiler would believe it, whereas it tries AMX before it uses it.
    cpu._is_avx512_bf16_supported = lambda: False
    cpu._is_amx_tile_supported = lambda: os.environ[VARIABLE] == "bf16"


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch.cpu":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            _change_answers(module)

        spec.loader.exec_module = execute_and_change
        return spec
