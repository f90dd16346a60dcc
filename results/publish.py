"""Run the studies of claims.yaml and keep their reports: python results/publish.py [NAME ... | all]

With no name it only writes README.md, and the headlines in the project's README, again.
Stopped, it goes on from where it was.
"""

import gzip
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict

from ablate.analysis.findings import Effect, Findings, Trend
from ablate.analysis.wording import signed, span
from ablate.report.pages import markdown_text

HERE = Path(__file__).absolute().parent
OUTPUTS = HERE.parent / "outputs"
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")  # from Debian's dict-gcide
HEADLINES = re.compile(r"^\| Question \| Answer \|\n(\|.*\n)*", re.MULTILINE)
DECISIVE = ("better", "worse", "equivalent", "unstable")


class Study(BaseModel):
    model_config = ConfigDict(extra="forbid")

    claim: str
    published: str
    expects: dict[str, list[str]]
    sweep: str | None = None
    corpus: str | None = None
    budget: str | None = None
    overrides: list[str] = []


class Claims(BaseModel):
    scale: list[str]
    protocol: list[str]
    corpora: dict[str, list[str]]
    headlines: list[str]
    studies: dict[str, Study]

    def arguments(self, name: str) -> list[str]:
        study = self.studies[name]
        corpus = self.corpora[study.corpus] if study.corpus else []
        named = [f"wandb.group={name}"] if study.sweep else []
        protocol = [*self.protocol, f"budget={study.budget}"] if study.budget else []
        return ["sweep", study.sweep or name, *self.scale, *protocol, *corpus, *study.overrides, *named]


CLAIMS = Claims(**yaml.safe_load((HERE / "claims.yaml").read_text(encoding="utf-8")))


def run(name: str) -> None:
    if CLAIMS.studies[name].corpus == "English" and not (OUTPUTS / "gcide.txt").exists():
        OUTPUTS.mkdir(exist_ok=True)
        (OUTPUTS / "gcide.txt").write_bytes(gzip.decompress(GCIDE.read_bytes()))
    command = ["ablate", *CLAIMS.arguments(name)]
    if code := subprocess.call([sys.executable, "-m", *command], cwd=HERE.parent):
        sys.exit(code)
    reports = [
        path for path in OUTPUTS.glob("sweeps/*/report.json") if shlex.split(Findings.read(path).command) == command
    ]
    made = max(reports, key=lambda path: path.stat().st_mtime).parent
    shutil.rmtree(HERE / name, ignore_errors=True)
    shutil.copytree(made, HERE / name, ignore=shutil.ignore_patterns("*.html", "sweep.json", "wandb*", ".*"))


def rows() -> Iterator[str]:
    for name, study in CLAIMS.studies.items():
        cells = [name, "not run yet", ""]
        if (HERE / name).is_dir():
            findings = Findings.read(HERE / name / "report.json")
            baseline = markdown_text(findings.comparisons[0].baseline)
            against = f"{findings.title}, against {baseline}, in {findings.unit}:"
            effects = [_line(it, study) for it in findings.comparisons]
            effects += [f"interaction of {_line(it, study)}" for it in findings.interactions]
            effects += [_slope(it) for it in findings.trends if it.interval]
            cells = [f"[{name}]({name}/report.md)", "<br>".join([against, *effects]), _scale(findings, study)]
        yield "| " + " | ".join([cells[0], study.claim, study.published, *cells[1:]]) + " |"


def _line(effect: Effect, study: Study) -> str:
    figure = f"{signed(effect.difference)} ({span(effect.interval)}), " if effect.interval else ""
    note = f", since {effect.reason}" if effect.verdict in ("withheld", "unstable") else ""
    if expected := study.expects.get(effect.arm):
        note += " ✓" if effect.verdict in expected else " ✗" if effect.verdict in DECISIVE else ""
    return f"{markdown_text(effect.label)}: {figure}**{effect.verdict}**{note}"


def _slope(trend: Trend) -> str:
    return f"{markdown_text(trend.arm)}, change per tenfold size: {signed(trend.slope)} ({span(trend.interval)})"


def _scale(findings: Findings, study: Study) -> str:
    scale = findings.limits[0].removeprefix("Scale: ").partition(" (")[0]
    return f"{scale}{f' of {study.corpus}' if study.corpus else ''}; {len(findings.arms[0].runs)} seeds"


def headlines() -> Iterator[str]:
    yield "| Question | Answer |\n|---|---|\n"
    for name in CLAIMS.headlines:
        if (HERE / name).is_dir():
            findings = Findings.read(HERE / name / "report.json")
            question, answer = markdown_text(findings.question), markdown_text(findings.answer)
            yield f"| [{question}](results/{name}/report.md) | {answer} |\n"


def pages() -> dict[Path, str]:
    template, front = HERE / "README.template", HERE.parent / "README.md"
    return {
        HERE / "README.md": template.read_text(encoding="utf-8").replace("ROWS", "\n".join(rows())),
        front: HEADLINES.sub(lambda _: "".join(headlines()), front.read_text(encoding="utf-8")),
    }


if __name__ == "__main__":
    names = list(CLAIMS.studies) if sys.argv[1:] == ["all"] else sys.argv[1:]
    if unknown := set(names) - set(CLAIMS.studies):
        sys.exit(f"claims.yaml has no study {', '.join(unknown)}.")
    for name in [None, *names]:
        if name:
            run(name)
        for path, text in pages().items():
            path.write_text(text, encoding="utf-8")
