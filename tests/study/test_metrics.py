"""Sweeps that judge something other than the final loss."""

import math

import pytest
from scipy import stats
from support import run_folders, shell, strict_json
from synthetic import launch_with, noise


@pytest.fixture
def sweep(ablate, quick, out, tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.report.write.draw_all", lambda findings, curves: {})

    def run(content, measures_of=lambda spec: {}, loss_of=lambda spec: 2 + noise(spec), overrides=quick):
        trained = launch_with(monkeypatch, loss_of, measures_of)
        (tmp_path / "study.yaml").write_text(content if "seeds" in content else f"{content}\nseeds: 5")
        result = ablate("sweep", tmp_path / "study.yaml", *overrides)
        result.trained, reports = trained, list(out.glob("sweeps/*/report.json"))
        result.report = reports and strict_json(reports[0].read_text())
        return result

    return run


TWO = "arms: {plain: [], other: [attention=mqa]}\ntune: none\nmatch: none\n"


def other(spec):
    return spec.attention.kind == "mqa"


@pytest.mark.parametrize(
    ("metric", "verdict"),
    [
        ("decode_tokens_per_s", "better"),
        ("attention_entropy", "better"),
        ("log_z", "worse"),
        ("long_context_loss", "worse"),
    ],
)
def test_each_metric_has_its_direction(metric, verdict, sweep):
    result = sweep(f"{TWO}metric: {metric}", lambda spec: {metric: 3 + other(spec) + noise(spec)})
    (effect,), (plain, larger) = (
        result.report["comparisons"],
        ([run["value"] for run in arm["runs"]] for arm in result.report["arms"]),
    )
    assert effect["verdict"] == verdict
    assert effect["interval"] == pytest.approx(list(stats.ttest_rel(larger, plain).confidence_interval()))
    measures = {"decode_tokens_per_s": ("decode",), "long_context_loss": ("long_context",)}.get(metric, ())
    assert {spec.measure for spec in result.trained} == {measures}


def test_accuracy_is_better_when_higher(sweep, out):
    task = ["size=micro", "data=recall", f"output_dir={out}"]
    result = sweep(
        f"{TWO}metric: accuracy", lambda spec: {"accuracy": 0.9 - other(spec) / 2 + noise(spec)}, overrides=task
    )
    assert result.report["answer"].startswith("Accuracy: other is worse than plain")
    assert result.report["comparisons"][0]["difference"] == pytest.approx(-0.5, abs=0.01)


@pytest.mark.parametrize(
    ("metric", "value", "loss_gap", "verdict"),
    [
        ("accuracy", 1.0, 0.001, "equivalent"),
        ("accuracy", 1.0, 0, "withheld"),
        ("long_context_loss", 3.0, 0.001, "equivalent"),
        ("long_context_loss", 3.0, 0, "withheld"),
    ],
)
def test_a_tie_points_to_a_wiring_fault_only_if_the_losses_tie_too(metric, value, loss_gap, verdict, sweep, quick, out):
    task = ["size=micro", "data=recall", f"output_dir={out}"]
    result = sweep(
        f"{TWO}metric: {metric}\nseeds: {15 if verdict == 'equivalent' and metric == 'accuracy' else 3}",
        lambda spec: {metric: value},
        lambda spec: 2 + spec.seed / 100 + loss_gap * other(spec),
        overrides=task if metric == "accuracy" else quick,
    )
    assert result.report["comparisons"][0]["verdict"] == verdict


def test_a_report_says_how_many_failures_its_solved_seeds_allow(sweep, out):
    task = ["size=micro", "data=recall", f"output_dir={out}"]
    result = sweep(f"{TWO}metric: accuracy\nseeds: 4", lambda spec: {"accuracy": 0.97 + noise(spec)}, overrides=task)
    bound = stats.binomtest(0, 4).proportion_ci().high
    expected = f"4 seeds that all solve the task still allow up to {bound:.0%}"
    assert any(limit.startswith(expected) for limit in result.report["limits"])


def test_a_logit_is_judged_by_its_order_of_magnitude(sweep):
    result = sweep(
        f"{TWO}metric: max_attention_logit", lambda spec: {"max_attention_logit": 10 ** (3 - other(spec) + noise(spec))}
    )
    assert result.report["comparisons"][0]["difference"] == pytest.approx(-1, abs=0.01)


def test_cache_bytes_need_no_noise_for_a_verdict(sweep):
    (effect,) = sweep(f"{TWO}metric: kv_bytes_per_token").report["comparisons"]
    assert (effect["verdict"], effect["difference"]) == ("better", -4 * 2 * 2 * (64 - 16))


def test_an_arm_with_no_value_is_not_called_unstable(sweep):
    result = sweep(f"{TWO}metric: long_context_loss", lambda spec: {"long_context_loss": None if other(spec) else 3})
    (effect,) = result.report["comparisons"]
    assert (effect["verdict"], "cannot extrapolate" in effect["reason"]) == ("withheld", True)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("metric: acuracy", "Did you mean accuracy?"),
        ("metric: accuracy", "its data is no task"),
        ("metric: loss_spike_score", "at least 200 steps"),
        ("metric: attn_cap_active", "no such cap"),
        ("metric: log_z\nbase: [train.probe_every=null]", "probe_every=null"),
        ("metric: sensitivity", "add stress: true"),
        ("stress: true", "tune would be ignored"),
    ],
)
def test_what_could_not_be_judged_is_refused_before_training(keys, cause, sweep):
    result = sweep(TWO + keys)
    assert (result.code, result.trained, cause in result.text) == (2, [], True), result.text


def test_stress_gives_wortsmans_sensitivity_and_the_stable_range(sweep):
    def loss_of(spec):
        lr = spec.optimizer.lr
        if not other(spec) and (lr > 0.05 or (lr == 0.03 and spec.seed == 1)):
            return None
        return 2 + 0.1 * abs(math.log10(lr / 3e-3)) + noise(spec)

    result = sweep("arms: {plain: [], other: [attention=mqa]}\nstress: true\nseeds: 3", loss_of=loss_of)
    assert sorted({spec.optimizer.lr for spec in result.trained}) == [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]
    assert len(result.trained) == 2 * 7 * 3
    for arm in result.report["arms"]:
        for run in arm["runs"]:
            specs = [it for it in result.trained if it.seed == run["seed"] and other(it) == (arm["name"] == "other")]
            losses = [loss_of(spec) or 5.5 for spec in specs]  # a divergence counts as the loss at init
            assert run["value"] == pytest.approx(sum(losses) / 7 - min(losses))
    assert [
        (it["tuning"]["last_stable_rate"], it["tuning"]["first_unstable_rate"]) for it in result.report["arms"]
    ] == [
        (1e-2, 3e-2),
        (3e-1, None),
    ]
    assert result.report["comparisons"][0]["verdict"] == "better"
    assert "0.03 (1 of 3)" in result.text


@pytest.mark.thorough
def test_a_real_sweep_measures_and_draws(quick, out, tmp_path):
    (file := tmp_path / "long.yaml").write_text(f"{TWO}metric: long_context_loss\nseeds: 2\nbase: ['measure=[decode]']")
    assert (result := shell("sweep", file, *quick)).code == 0, result.text
    assert all((run / "eval.json").exists() for run in run_folders(out))
    page = (out / "sweeps" / "long" / "report.md").read_text()
    for shown in ("by_position.png", "kv_bytes.png", "max_logit.png", "log_z.png", "decode tokens/s", "least entropy"):
        assert shown in page

    # Another sweep shares the baseline's runs, but has not asked for their curve.
    (file := tmp_path / "gate.yaml").write_text("arms: {gated: [], plain: [activation=relu]}\ntune: none\nseeds: 1")
    assert shell("sweep", file, *quick).code == 0
    assert len(run_folders(out)) == 5
    assert "Past the training length" not in (out / "sweeps" / "gate" / "report.md").read_text()
