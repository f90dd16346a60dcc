"""With --json, standard output is one document."""

import subprocess

from support import ABLATE, strict_json

NOISY = """import atexit, ctypes, os, subprocess, sys
print("by print")
sys.__stdout__.write("by the first stream")
os.write(1, b"by the descriptor")
subprocess.run(["echo", "by a child"])
ctypes.CDLL(None).printf(b"by C, at exit")
atexit.register(print, "by an exit handler")
import ablate
class Mish(ablate.Activation, kind="mish"):
    def build(self):
        return __import__("torch").nn.Mish()
"""
WRITERS = ["print", "the first stream", "the descriptor", "a child", "C, at exit", "an exit handler"]


def test_whatever_else_is_written_goes_to_standard_error(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    command = [*ABLATE, "describe", "size=micro", "activation=mish", "--plugin", tmp_path / "noisy.py", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert strict_json(result.stdout)["format"] == 1
    assert [writer for writer in WRITERS if f"by {writer}" not in result.stderr] == []
