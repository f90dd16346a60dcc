"""The published results follow from their runs."""

import csv
import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from ablate.analysis.findings import Findings
from ablate.analysis.wording import answer, signed, span

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
SWEEPS = sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml"))
CONTROLS = {"recall", "selective_copy", "hops", "worth_control"}  # which test ablate, and no claim
REPORTS = sorted(path.parent.name for path in RESULTS.glob("*/report.json"))


@pytest.fixture(scope="module")
def publish():
    return runpy.run_path(str(RESULTS / "publish.py"))


def test_the_pages_are_what_the_reports_give(publish):
    for path, text in publish["pages"]().items():
        assert path.read_text(encoding="utf-8") == text
        assert "noise_floor/report.md" in text
    studies = publish["CLAIMS"].studies
    assert {study.sweep or name for name, study in studies.items()} == set(SWEEPS) - CONTROLS
    assert set(REPORTS) <= set(studies)


def test_the_results_are_small_and_hold_no_weights():
    files = [path for path in RESULTS.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert sum(path.stat().st_size for path in files) < 15e6
    assert {path.suffix for path in files} <= {".md", ".json", ".csv", ".png", ".yaml", ".py", ".template"}


def figures(rows, arm, metric):
    """From report.csv alone: the arm's figure for each seed, which is NaN where there is none."""
    own = [row for row in rows if (row["arm"], row["rung"]) == (arm["name"], arm["rung"])]
    if metric == "sensitivity":
        for run in arm["runs"]:
            # The loss at the first step, at which a diverged run is scored, is known only as a mean over the seeds.
            initial = arm["tuning"]["points"][0]["initial_loss"]
            losses = [min(float(row["val_loss"] or "inf"), initial) for row in own if int(row["seed"]) == run["seed"]]
            assert run["value"] == pytest.approx(np.mean(losses) - min(losses), abs=0.1 * (initial in losses) + 1e-9)
        return np.array([run["value"] for run in arm["runs"]])
    confirming = sorted((row for row in own if row["stage"] == "confirm"), key=lambda row: int(row["seed"]))
    if tried := [row for row in own if row["stage"] == "tune"]:
        loss = "val_bits_per_byte" if metric == "val_bits_per_byte" else "val_loss"
        assert {row["lr"] for row in confirming} == {min(tried, key=lambda row: float(row[loss] or "inf"))["lr"]}
    return np.array([abs(float(row[metric] or "nan")) if row["status"] == "finished" else np.nan for row in confirming])


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_follows_from_its_runs(name, publish):
    report = json.loads((RESULTS / name / "report.json").read_text(encoding="utf-8"))
    page = (RESULTS / name / "report.md").read_text(encoding="utf-8")
    rows = list(csv.DictReader((RESULTS / name / "report.csv").read_text(encoding="utf-8").splitlines()))
    assert report["complete"]
    assert report["command"].split() == ["ablate", *publish["CLAIMS"].arguments(name)]
    values = {(arm["rung"], arm["name"]): figures(rows, arm, report["metric"]) for arm in report["arms"]}
    for arm in report["arms"]:
        assert len(arm["runs"]) >= 5
        stored = np.array([run["value"] for run in arm["runs"]], dtype=float)
        np.testing.assert_allclose(stored, values[arm["rung"], arm["name"]])

    effects = report["comparisons"] + report["interactions"]
    assert set(publish["CLAIMS"].studies[name].expects) <= {effect["arm"] for effect in effects}
    for effect in effects:
        own = {arm: value for (rung, arm), value in values.items() if rung == effect["rung"]}
        baseline = own.pop(effect["baseline"])
        if effect in report["comparisons"]:
            differences = own[effect["arm"]] - baseline
        else:
            both = own.pop(effect["arm"].replace(" and ", " "))
            differences = both - sum(own.values()) + baseline
        if np.isnan(differences).any():
            assert effect["verdict"] in ("unstable", "withheld")
            continue
        if differences.any():
            low, high = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.05 / len(effects))
            low, high = (differences[0],) * 2 if math.isnan(low) else (low, high)
            assert [effect["difference"], *effect["interval"]] == pytest.approx([differences.mean(), low, high])
            assert f"{signed(differences.mean())} | {span((low, high))} | {effect['verdict']}" in page.replace("*", "")
            lower, higher = ("worse", "better") if report["higher_is_better"] else ("better", "worse")
            verdict = lower if high < 0 else higher if low > 0 else "inconclusive"
            assert effect["verdict"] in ("withheld", "equivalent" if max(-low, high) < report["margin"] else verdict)

    findings = Findings(**report)
    assert findings.answer == answer(findings)
    assert findings.answer in page.replace("\\", "")

    baselines = {arm["rung"]: arm for arm in report["arms"] if arm["baseline"]}
    for trend in (it for it in report["trends"] if it["interval"]):
        sizes = np.log10([baselines[rung][trend["against"]] for rung in trend["rungs"]])
        gaps = [values[rung, trend["arm"]] - values[rung, baselines[rung]["name"]] for rung in trend["rungs"]]
        slopes = [stats.linregress(sizes, of_seed).slope for of_seed in np.transpose(gaps)]
        interval = stats.ttest_1samp(slopes, 0).confidence_interval(1 - 0.05 / len(report["trends"]))
        assert [trend["slope"], *trend["interval"]] == pytest.approx([np.mean(slopes), *interval])
