"""results/README.md, and the findings in the project's README, from claims.yaml and the reports."""

import re
from pathlib import Path
from typing import NamedTuple

from claims import CLAIMS, DECIDED, HERE, Study, effects_of, report_of, with_figures
from jinja2 import Environment, StrictUndefined

from ablate.method.findings import Effect, Multiplier
from ablate.report.index import markdown_text
from ablate.report.tables.sweep import predictions, worth_in_flops
from ablate.report.text import answer as wording
from ablate.report.text.words import signed, span
from ablate.store.report import Report

_HEADLINES = re.compile(r"(?<=<!-- results/publish.py writes this list. -->\n)(- .*\n)*")


class Section(NamedTuple):
    name: str
    study: Study
    answer: str
    table: str
    predictions: str
    scale: str


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    front = HERE.parent / "README.md"
    headlines = "".join(
        f"- {with_figures(finding.says, finding.study)} ([report](results/{finding.study}/report.md))\n"
        for finding in CLAIMS.findings
        if finding.headline
    )
    return {
        HERE / "README.md": _results_page(),
        front: _HEADLINES.sub(lambda _: headlines, front.read_text(encoding="utf-8")),
    }


def _results_page() -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    template = environment.from_string((HERE / "README.template").read_text(encoding="utf-8"))
    findings = [
        (with_figures(finding.says, finding.study), _anchor(CLAIMS.studies[finding.study].title))
        for finding in CLAIMS.findings
    ]
    return template.render(
        findings=findings,
        until_decided=[_section(name) for name in CLAIMS.published if report_of(name).rule > 1],
        five_seeds=[_section(name) for name in CLAIMS.published if report_of(name).rule == 1],
        hours=round(sum(int(study.budget.removesuffix("m")) for study in CLAIMS.studies.values() if study.budget) / 60),
        not_run=[name for name in CLAIMS.studies if name not in CLAIMS.published],
    )


def _anchor(title: str) -> str:
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def _section(name: str) -> Section:
    study = CLAIMS.studies[name]
    findings = report_of(name)
    answer = with_figures(study.answer, name) if study.answer else markdown_text(findings.answer)
    return Section(name, study, answer, _table(findings, study), _predictions(findings), _scale(findings, study))


def _table(findings: Report, study: Study) -> str:
    worths = {multiplier.label: _worth(multiplier) for multiplier in findings.scale.multipliers}
    baseline = markdown_text(findings.comparisons[0].baseline)
    rows = []
    for effect in effects_of(findings):
        row = {
            "Arm": _name(effect, findings),
            f"Minus {baseline}, in {findings.unit}": signed(effect.difference),
            "Interval": span(effect.interval),
            "Verdict": _verdict(effect, study, findings.margin),
        }
        if findings.sequential:
            row["Seeds"] = str(effect.seeds or "")
        if worths:
            row["Worth in FLOPs"] = worths.get(effect.label, "")
        rows.append(row)
    return _as_markdown(rows)


def _predictions(findings: Report) -> str:
    """The report's table of what was predicted for a larger rung. It is empty if the study has no such rung."""
    table = predictions(findings)
    headings = [column.capitalize() for column in table.columns]
    rows = [dict(zip(headings, map(markdown_text, cells), strict=True)) for cells in table.rows]
    return _as_markdown(rows) if rows else ""


def _as_markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _name(effect: Effect, findings: Report) -> str:
    if effect in findings.interactions:
        return "the interaction"
    if effect in findings.pooled:
        return f"{markdown_text(effect.arm)}, pooled"
    return markdown_text(effect.label)


def _worth(multiplier: Multiplier) -> str:
    worth = worth_in_flops(multiplier)
    return rf"{worth} \*" if multiplier.is_extrapolated else worth


def _verdict(effect: Effect, study: Study, margin: float) -> str:
    expected = study.expects.get(effect.arm, [])
    if effect.verdict in expected:
        return f"{effect.verdict} ✓"
    if "equivalent" in expected and effect.verdict in ("better", "worse") and min(map(abs, effect.interval)) < margin:
        return effect.verdict
    if expected and effect.verdict in (*DECIDED, "unstable"):
        return f"{effect.verdict} ✗"
    return effect.verdict


def _scale(findings: Report, study: Study) -> str:
    size = findings.limits[findings.limit_kinds.index("scale")]
    size = size.removeprefix("Scale: ").partition(" (")[0]
    if study.corpus:
        size += f" of {study.corpus}"
    sentences = [f"The models have {size}."]
    if findings.rule == 1 and findings.metric != "sensitivity" and findings.arms[0].tuning:
        sentences.append("The study has five fixed seeds, and is tuned by grid point.")
    elif findings.rule == 1:
        sentences.append("The study has five fixed seeds, and is not tuned.")
    elif findings.ending == "budget":
        sentences.append(f"The study ended at its budget of {study.budget}.")
    sentences.append(f"The margin is {wording.size(findings.margin)}.")
    return " ".join(sentences)
