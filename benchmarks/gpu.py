"""Everything that needs a real GPU, the most important first: python benchmarks/gpu.py [PART ...]

With no PART it runs all but `options`, in under 25 minutes, and `everything` adds that one. A part stops at its
time limit, and the same command goes on. Each writes benchmarks/figures/CARD/PART.json, from which the GPU tables
in docs/performance.md are made. `tables` only makes those again. To measure a part anew, delete its file.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import gpu_tables
from gpu_parts import PARTS, ROOT, Bench, OutOfTime, StepFailed

DESCRIBE_THE_CARD = """
import json, platform, torch
from importlib.metadata import version
if torch.cuda.is_available():
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": version("triton")}
    print(json.dumps({"card": torch.cuda.get_device_name(), "versions": versions}))
"""


def run_part(name, machine, figures_folder, work, is_rehearsal):
    """Whether nothing failed."""
    path = figures_folder / re.sub(r"\W+", "-", machine["card"]).lower() / f"{name}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    if stored.get("versions") != machine["versions"]:
        stored = {"format": 1, **machine, "rehearsal": is_rehearsal, "complete": False, "figures": {}}
    if stored["complete"]:
        print(f"{name} is done already.", flush=True)
        return True
    part, began = PARTS[name], time.monotonic()
    print(f"{name}, for {part.minutes} minutes at most.", flush=True)

    def save():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(stored, indent=1) + "\n")

    bench = Bench(work / path.parent.name, began + 60 * part.minutes, is_rehearsal, stored["figures"], save)
    try:
        part.measure(bench)
        stored["complete"] = True
    except OutOfTime:
        print(f"{name} is not finished. The same command goes on with it.", flush=True)
    except StepFailed as failure:
        print(f"{name} FAILED: {failure}", flush=True)
        return False
    finally:
        save()
        print(f"{name} took {time.monotonic() - began:.0f} s.", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join([*PARTS, "everything", "tables"]))
    parser.add_argument("--rehearse", type=Path, metavar="FOLDER", help="run each part briefly, and write only there")
    args = parser.parse_args()
    if args.parts == ["tables"]:
        return gpu_tables.update_docs()
    names = list(PARTS) if args.parts == ["everything"] else args.parts or [name for name in PARTS if name != "options"]
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"{unknown[0]} is no part.")
    machine = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE_THE_CARD]) or "null")
    if machine is None:
        sys.exit(f"The torch of {sys.executable} sees no GPU. Name another with: make gpu GPU_PYTHON=...")
    if machine["card"] == gpu_tables.NULL_GPU and not args.rehearse:
        sys.exit("The null GPU measures nothing. Use --rehearse FOLDER.")
    figures = args.rehearse / "figures" if args.rehearse else gpu_tables.FIGURES
    work = args.rehearse or ROOT / "outputs" / "gpu"
    outcomes = [run_part(name, machine, figures, work.absolute(), bool(args.rehearse)) for name in names]
    if args.rehearse:
        (args.rehearse / "tables.md").write_text(gpu_tables.tables(gpu_tables.read(figures)))
    else:
        gpu_tables.update_docs()
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
