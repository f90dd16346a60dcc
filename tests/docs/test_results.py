"""The published results follow from their runs."""

import csv
import importlib
import io
import json
import math
import shlex

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import stats
from support import ROOT, job_for

from ablate.report.text.answer import answer
from ablate.report.text.words import signed, span
from ablate.store.report import Report

RESULTS = ROOT / "results"
SWEEPS = sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml"))
CONTROLS = {"recall", "selective_copy", "hops", "worth_control"}  # which test ablate, and no claim
REPORTS = sorted(path.parent.name for path in RESULTS.glob("*/report.json"))


@pytest.fixture
def module(monkeypatch):
    """Imports one of the scripts in results/."""
    monkeypatch.syspath_prepend(RESULTS)
    return importlib.import_module


def stored(name):
    return json.loads((RESULTS / name / "report.json").read_text(encoding="utf-8"))


def test_the_pages_are_what_the_reports_give(module):
    for path, text in module("pages").pages().items():
        assert path.read_text(encoding="utf-8") == text
    claims = module("claims").CLAIMS
    assert {study.sweep or name for name, study in claims.studies.items()} == set(SWEEPS) - CONTROLS
    assert set(REPORTS) <= set(claims.studies)
    assert len(claims.findings) == 10


def test_the_figure_has_every_decided_effect(module):
    kinds = ("comparisons", "interactions", "pooled")
    effects = [effect for name in REPORTS for kind in kinds for effect in stored(name).get(kind, [])]
    decided = [effect["difference"] for effect in effects if effect["verdict"] in ("better", "worse", "equivalent")]
    figure = module("figure")
    drawn = [row.effect.difference for rows in figure.rows_by_axis().values() for row in rows if row.effect]
    assert sorted(drawn) == sorted(decided)
    # Its height follows from its rows, so a figure that was not drawn again has another.
    assert Image.open(io.BytesIO(figure.effects_png())).size == Image.open(RESULTS / "effects.png").size


def test_a_sentence_cannot_claim_a_verdict_that_its_report_lacks(module):
    claims = module("claims")
    assert claims.with_figures("costs {worse: dropout}", "regularization") == "costs 0.10"
    for text in ("{better: dropout}", "{worse: drop out}", "{worth: dropout}", "{mean: drop out}"):
        with pytest.raises(claims.OutdatedText):
            claims.with_figures(text, "regularization")


def test_the_best_small_preset_is_the_design_that_was_studied(module):
    scale = module("claims").CLAIMS.scale
    sweep = yaml.safe_load((ROOT / "sweeps" / "best_ideas.yaml").read_text(encoding="utf-8"))
    ideas = [override for overrides in sweep["leave_one_out"].values() for override in overrides]
    studied = job_for(*scale, *sweep["base"], *ideas)
    assert job_for(*scale, "preset=best_small").architecture == studied.architecture


def test_the_results_are_small_and_hold_no_weights():
    files = [path for path in RESULTS.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert sum(path.stat().st_size for path in files) < 20e6
    assert {path.suffix for path in files} <= {".md", ".json", ".csv", ".png", ".yaml", ".py", ".template"}


def figures(rows, arm, report):
    """From report.csv alone: the arm's figure for each seed, which is NaN where there is none."""
    metric = report["metric"]
    own = [row for row in rows if (row["arm"], row["rung"]) == (arm["name"], arm["rung"])]
    if metric == "sensitivity":
        for run in arm["runs"]:
            # The loss at the first step, at which a diverged run is scored, is known only as a mean over the seeds.
            initial = arm["tuning"]["points"][0]["initial_loss"]
            losses = [min(float(row["val_loss"] or "inf"), initial) for row in own if int(row["seed"]) == run["seed"]]
            assert run["value"] == pytest.approx(np.mean(losses) - min(losses), abs=0.1 * (initial in losses) + 1e-9)
        return np.array([run["value"] for run in arm["runs"]])
    confirming = sorted((row for row in own if row["stage"] == "confirm"), key=lambda row: int(row["seed"]))
    tried = [row for row in own if row["stage"] == "tune"]
    assert not {row["seed"] for row in tried} & {row["seed"] for row in confirming}
    if tried and report.get("rule", 1) == 1:
        loss = "val_bits_per_byte" if metric == "val_bits_per_byte" else "val_loss"
        assert {row["lr"] for row in confirming} == {min(tried, key=lambda row: float(row[loss] or "inf"))["lr"]}
    return np.array([abs(float(row[metric] or "nan")) if row["status"] == "finished" else np.nan for row in confirming])


def differences_of(effect, report, values):
    seeds = len(effect["differences"])

    def of_rung(rung):
        return {arm: by_seed[:seeds] for (its_rung, arm), by_seed in values.items() if its_rung == rung}

    if effect in report.get("pooled", []):
        rungs = dict.fromkeys(arm["rung"] for arm in report["arms"] if not arm.get("predicted"))
        return np.mean([of_rung(rung)[effect["arm"]] - of_rung(rung)[effect["baseline"]] for rung in rungs], 0)
    arms = of_rung(effect["rung"])
    baseline = arms.pop(effect["baseline"])
    if effect in report["comparisons"]:
        return arms[effect["arm"]] - baseline
    both = arms.pop(effect["arm"].replace(" and ", " "))
    return both - sum(arms.values()) + baseline


def interval_of(differences, confidence, tuning_error):
    """The paired t interval, widened as docs/method.md says."""
    if not np.ptp(differences):
        return differences[0], differences[0]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(confidence)
    half_width = math.hypot((high - low) / 2, stats.norm.ppf(0.5 + confidence / 2) * tuning_error)
    return differences.mean() - half_width, differences.mean() + half_width


def accuracy_interval_of(ours, theirs, confidence):
    """Accuracies that fall into two distant groups are compared as proportions, as docs/method.md says."""
    ordered = np.sort([*ours, *theirs])
    failed, solved = np.split(ordered, [np.diff(ordered).argmax() + 1])
    if solved[0] - failed[-1] < max(0.25, np.ptp(failed), np.ptp(solved)):
        return np.clip(interval_of(ours - theirs, confidence, 0.0), -1, 1)
    our, their = (stats.binomtest(int(sum(runs >= solved[0])), len(runs)) for runs in (ours, theirs))
    (our_low, our_high), (their_low, their_high) = our.proportion_ci(confidence), their.proportion_ci(confidence)
    difference = our.statistic - their.statistic
    low = difference - math.hypot(our.statistic - our_low, their_high - their.statistic)
    high = difference + math.hypot(our_high - our.statistic, their.statistic - their_low)
    gap, mean = solved.mean() - failed.mean(), np.mean(ours - theirs)
    return min(gap * low, mean), max(gap * high, mean)


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_follows_from_its_runs(name, module):
    claims = module("claims").CLAIMS
    report = stored(name)
    page = (RESULTS / name / "report.md").read_text(encoding="utf-8")
    rows = list(csv.DictReader((RESULTS / name / "report.csv").read_text(encoding="utf-8").splitlines()))
    assert report["complete"]
    implied = {f"wandb.group={name}", *(["seeds=5"] if len(report["arms"][0]["runs"]) == 5 else [])}
    assert {*shlex.split(report["command"]), *implied} == {"ablate", *claims.arguments(name), *implied}
    values = {(arm["rung"], arm["name"]): figures(rows, arm, report) for arm in report["arms"]}
    for arm in report["arms"]:
        by_seed = np.array([run["value"] for run in arm["runs"]], dtype=float)
        np.testing.assert_allclose(by_seed, values[arm["rung"], arm["name"]])

    effects = report["comparisons"] + report["interactions"] + report.get("pooled", [])
    assert set(claims.studies[name].expects) <= {effect["arm"] for effect in effects}
    for effect in effects:
        differences = differences_of(effect, report, values)
        if np.isnan(differences).any() or not differences.size:
            assert effect["verdict"] in ("unstable", "withheld")
            continue
        if report.get("rule", 1) == 1:
            assert len(differences) == 5
            low, high = interval_of(differences, 1 - 0.05 / len(effects), 0.0)
        elif report["metric"] == "accuracy":
            ours, theirs = (values[effect["rung"], effect[side]][: len(differences)] for side in ("arm", "baseline"))
            low, high = accuracy_interval_of(ours, theirs, effect["confidence"])
        else:
            assert effect["confidence"] > 0.99  # even a lone comparison shares its 5% among more than five looks
            low, high = interval_of(differences, effect["confidence"], effect["tuning_error"] or 0.0)
        assert [effect["difference"], *effect["interval"]] == pytest.approx([differences.mean(), low, high])
        assert f"{signed(differences.mean())} | {span((low, high))} | {effect['verdict']}" in page.replace("*", "")
        lower, higher = ("worse", "better") if report["higher_is_better"] else ("better", "worse")
        verdict = lower if high < 0 else higher if low > 0 else "inconclusive"
        assert effect["verdict"] in ("withheld", "equivalent" if max(-low, high) < report["margin"] else verdict)

    findings = Report.read(RESULTS / name / "report.json")
    assert findings.answer.startswith(answer(findings))
    assert " ".join(findings.answer_paragraphs) == findings.answer
    assert all(paragraph in page.replace("\\", "") for paragraph in findings.answer_paragraphs)

    baselines = {arm["rung"]: arm for arm in report["arms"] if arm["baseline"]}
    for trend in (trend for trend in report["trends"] if trend["interval"] and findings.rule == 1):
        sizes = np.log10([baselines[rung][trend["against"]] for rung in trend["rungs"]])
        gaps = [values[rung, trend["arm"]] - values[rung, baselines[rung]["name"]] for rung in trend["rungs"]]
        slopes = [stats.linregress(sizes, of_seed).slope for of_seed in np.transpose(gaps)]
        interval = stats.ttest_1samp(slopes, 0).confidence_interval(1 - 0.05 / len(report["trends"]))
        assert [trend["slope"], *trend["interval"]] == pytest.approx([np.mean(slopes), *interval])
