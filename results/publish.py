"""Run the studies of claims.yaml and keep their reports: python results/publish.py [NAME ... | all]

With no name it only writes the pages and the figure again. If it is stopped, the same command goes on.
"""

import gzip
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from claims import CLAIMS, HERE, OutdatedText
from figure import effects_png
from pages import pages

from ablate.store.report import Report

OUTPUTS = HERE.parent / "outputs"
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")  # from Debian's dict-gcide


def run(name: str) -> None:
    """Run a study, and put its report in the place of the one before."""
    if CLAIMS.studies[name].corpus == "English" and not (OUTPUTS / "gcide.txt").exists():
        OUTPUTS.mkdir(exist_ok=True)
        (OUTPUTS / "gcide.txt").write_bytes(gzip.decompress(GCIDE.read_bytes()))
    command = ["ablate", *CLAIMS.arguments(name)]
    if code := subprocess.call([sys.executable, "-m", *command], cwd=HERE.parent):
        sys.exit(code)
    reports = [
        path for path in OUTPUTS.glob("sweeps/*/report.json") if shlex.split(Report.read(path).command) == command
    ]
    newest = max(reports, key=lambda path: path.stat().st_mtime).parent
    shutil.rmtree(HERE / name, ignore_errors=True)
    shutil.copytree(newest, HERE / name, ignore=shutil.ignore_patterns("*.html", "sweep.json", "wandb*", ".*"))


def write_pages() -> None:
    try:
        texts = pages()
    except OutdatedText as outdated:
        sys.exit(f"{outdated} Rewrite that sentence, and run this again with no name.")
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    (HERE / "effects.png").write_bytes(effects_png())


if __name__ == "__main__":
    names = list(CLAIMS.studies) if sys.argv[1:] == ["all"] else sys.argv[1:]
    if unknown := set(names) - set(CLAIMS.studies):
        sys.exit(f"claims.yaml has no study {', '.join(unknown)}.")
    for name in names:
        run(name)
    write_pages()
