"""Tuning, confirming and judging, on planted losses."""

import json
import math

import pytest
from scipy import stats
from support import shell, strict_json
from synthetic import bowl, launch_with, noise

PRE_POST = "arms: {pre: [], post: [norm_placement=post]}\n"


@pytest.fixture
def sweep(ablate, quick, out, tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.report.write.draw_all", lambda findings, curves: {})

    def run(content, loss_of, *arguments):
        trained = launch_with(monkeypatch, loss_of)
        (tmp_path / "study.yaml").write_text(content or "")
        result = ablate(*(["sweep", tmp_path / "study.yaml"] if content else ["-m"]), *quick, *arguments)
        reports = sorted(out.glob("sweeps/*/report.json"), key=lambda path: path.stat().st_mtime)
        result.trained, result.report = trained, reports and strict_json(reports[-1].read_text())
        return result

    return run


def is_post(spec):
    return spec.norm_placement.kind == "post"


def post_wins_at_its_own_rate(spec):
    return 2 + noise(spec) + (bowl(spec, 1e-3) - 0.05 if is_post(spec) else bowl(spec))


def test_each_arm_gets_its_own_rate_and_fresh_paired_seeds(sweep):
    result = sweep(PRE_POST, post_wins_at_its_own_rate)
    assert result.code == 0, result.text
    tuning = [spec for spec in result.trained if spec.wandb.job_type == "tune"]
    confirming = [spec for spec in result.trained if spec.wandb.job_type == "confirm"]
    assert sorted(spec.optimizer.lr for spec in tuning if is_post(spec)) == [
        5e-4,
        1e-3,
        2e-3,
        4e-3,
        8e-3,
        1.6e-2,
        3.2e-2,
    ]
    assert {(is_post(s), s.optimizer.lr, s.seed) for s in confirming} == {
        (post, lr, seed) for post, lr in ((False, 8e-3), (True, 1e-3)) for seed in range(5)
    }
    assert not {spec.seed for spec in tuning} & {spec.seed for spec in confirming}
    (effect,) = result.report["comparisons"]
    pre, post = ([run["value"] for run in arm["runs"]] for arm in result.report["arms"])
    assert effect["verdict"] == "better"
    assert effect["interval"] == pytest.approx(list(stats.ttest_rel(post, pre).confidence_interval()))
    assert effect["at_baseline_rate"] == pytest.approx(0.4, abs=0.02)  # one shared rate gives the reverse
    assert "post is better than pre" in result.text

    again = sweep(PRE_POST, post_wins_at_its_own_rate)
    assert (again.trained, again.report) == ([], result.report)
    assert "22 runs, of which 22 are done" in sweep(PRE_POST, None, "--dry-run").text
    more = sweep(PRE_POST, post_wins_at_its_own_rate, "seeds=6")
    assert len(more.trained) == 2
    assert "run before with 5 seeds" in more.text


def test_a_best_rate_that_stays_on_the_edge_withholds_the_verdict(sweep):
    result = sweep(
        PRE_POST + "tune_extensions: 2", lambda spec: 2 + noise(spec) + bowl(spec, 1.0 if is_post(spec) else 8e-3)
    )
    assert max(spec.optimizer.lr for spec in result.trained) == 0.128
    (effect,) = result.report["comparisons"]
    assert (effect["verdict"], effect["reason"]) == ("withheld", "the best rate of post is the highest that was tried")


def test_an_arm_that_diverges_at_every_rate(sweep):
    result = sweep(PRE_POST, lambda spec: None if is_post(spec) else 2 + noise(spec) + bowl(spec))
    assert result.code == 0
    assert min(spec.optimizer.lr for spec in result.trained) == 2.5e-4
    assert "diverged at every rate" in result.report["comparisons"][0]["reason"]


def test_a_divergence_makes_the_arm_unstable_however_good_its_survivors(sweep):
    result = sweep(PRE_POST, lambda s: None if is_post(s) and s.seed == 3 else 2 - is_post(s) + noise(s), "tune=none")
    (effect,) = result.report["comparisons"]
    assert (effect["verdict"], effect["reason"], effect["interval"]) == ("unstable", "1 of 5 runs diverged", None)
    assert result.report["arms"][1]["mean"] is None
    assert "Not tuned" in result.text


def test_a_failed_run_withholds_the_verdict_until_it_is_there(sweep):
    def failing(spec):
        if is_post(spec) and spec.seed == 4:
            raise RuntimeError("planted fault")
        return 2 - is_post(spec) + noise(spec)

    result = sweep(PRE_POST, failing, "tune=none")
    assert (result.code, result.report["complete"], result.report["comparisons"][0]["verdict"]) == (
        1,
        False,
        "withheld",
    )
    assert "planted fault" in result.text
    assert sweep(PRE_POST, lambda spec: 1 + noise(spec), "tune=none").report["comparisons"][0]["verdict"] == "better"


def test_one_seed_gives_no_verdict(sweep):
    result = sweep(PRE_POST, lambda spec: 2 - is_post(spec), "tune=none", "seeds=1")
    assert result.report["comparisons"][0]["verdict"] == "withheld"


def test_a_factorial_finds_what_helps_only_together(sweep):
    def loss(spec):
        output, qk = spec.norm_placement.kind == "output", spec.stability.qk_norm is not None
        return 2 + noise(spec) + 0.03 * output + 0.03 * qk - 0.1 * output * qk

    report = sweep("factorial: {norm_placement: [pre, output], stability: [none, qk_norm]}\ntune: none", loss).report
    assert [effect["verdict"] for effect in report["comparisons"]] == ["worse", "worse", "better"]
    (interaction,) = report["interactions"]
    assert (interaction["verdict"], interaction["difference"]) == ("better", pytest.approx(-0.1, abs=0.006))
    assert report["confidence"] == 1 - 0.05 / 4
    assert report["answer"] == (
        "norm_placement=output and stability=qk_norm do better together than their separate effects add up to; "
        "norm_placement=output with stability=qk_norm is better than the baseline; "
        "stability=qk_norm and norm_placement=output are each worse than the baseline."
    )


def test_a_ladder_gives_the_effect_against_size(sweep):
    def loss(spec):
        return 2 + noise(spec) + is_post(spec) * 0.1 * math.log10(spec.model.n_layers)

    report = sweep(PRE_POST + "ladder: {model.n_layers: [1, 2, 8]}\ntune: none", loss).report
    assert [effect["verdict"] for effect in report["comparisons"]] == ["equivalent", "worse", "worse"]
    (trend,) = report["trends"]
    assert trend["against"] == "params_non_embedding"
    assert trend["interval"][0] < 0.1 < trend["interval"][1] < 0.11
    assert report["answer"] == (
        "At model.n_layers=1, post is equivalent to pre. At model.n_layers=2, post is worse than pre. "
        "At model.n_layers=8, post is worse than pre. With more parameters, post loses ground."
    )


def test_an_arm_that_fares_alike_along_a_ladder_is_named_once(sweep):
    def loss(spec):
        return 2 + noise(spec) + is_post(spec) * 0.1

    report = sweep(PRE_POST + "ladder: {model.n_layers: [1, 2, 8]}\ntune: none", loss).report
    assert report["answer"] == "At every rung, post is worse than pre."


def test_the_noise_floor_tunes_once_and_uses_other_seeds(sweep):
    result = sweep("noise_floor: 2\nseeds: 3", lambda spec: 2 + noise(spec) + bowl(spec))
    assert sorted(spec.seed for spec in result.trained) == [*range(9), *[1_000_000] * 5]
    assert [effect["verdict"] for effect in result.report["comparisons"]] == ["inconclusive"] * 2


def test_other_overrides_do_not_overwrite_a_report(sweep, out):
    for arguments in ([], ["model.n_layers=2"], ["wandb.project=other"]):
        sweep(PRE_POST, lambda spec: 2 + noise(spec), "tune=none", "seeds=2", *arguments)
    assert [path.name[:6] for path in sorted(out.glob("sweeps/*"))] == ["study", "study-"]


def test_a_plain_multirun_infers_its_arms_and_says_what_it_did_not_do(sweep):
    result = sweep(
        None, lambda s: 2 + noise(s) + 0.1 * is_post(s), "norm_placement=pre,post", "attention=mha,mqa", "seed=0,1,2,3"
    )
    verdicts = {effect["arm"]: effect["verdict"] for effect in result.report["comparisons"]}
    assert verdicts["norm_placement=post attention=mha"] == verdicts["norm_placement=post attention=mqa"] == "worse"
    assert len(verdicts) == 3
    assert "Not tuned" in result.text
    assert "Not matched: the arms differ from the baseline by up to 12." in result.text


def test_a_multirun_over_rates_never_judges_on_the_seed_that_chose_them(sweep):
    rates = "optimizer.lr=5e-4,1e-3,2e-3,8e-3,3e-2"
    report = sweep(None, post_wins_at_its_own_rate, "norm_placement=pre,post", rates, "seed=0,1,2,3").report
    assert [(arm["lr"], [run["seed"] for run in arm["runs"]]) for arm in report["arms"]] == [
        (8e-3, [1, 2, 3]),
        (1e-3, [1, 2, 3]),
    ]
    assert report["comparisons"][0]["verdict"] == "better"
    assert (
        sweep(None, post_wins_at_its_own_rate, "norm_placement=pre,post", rates).report["comparisons"][0]["verdict"]
        == "withheld"
    )
    assert "at a rate of 0.008" in sweep(None, post_wins_at_its_own_rate, rates).text


def test_different_validation_text_is_not_compared(sweep):
    (effect,) = sweep(None, lambda spec: 2 + noise(spec), "data.val_fraction=0.1,0.2", "seed=0,1,2").report[
        "comparisons"
    ]
    assert (effect["verdict"], effect["difference"]) == ("withheld", None)


def test_different_tokenizers_are_compared_in_bits_per_byte(sweep, ablate, out):
    sweep(PRE_POST, lambda spec: 2 + noise(spec) + is_post(spec), "tune=none")
    for path in out.glob("runs/post*/run.json"):
        run = json.loads(path.read_text())
        coarser = {
            "tokenizer_hash": "other",
            "val_tokens_per_byte": 0.5,
            "val_bits_per_byte": run["val_bits_per_byte"] / 2,
        }
        path.write_text(json.dumps(run | coarser))
    report = json.loads(ablate("report", out, "--json").out)
    assert (report["metric"], report["comparisons"][0]["verdict"]) == ("val_bits_per_byte", "better")
    assert report["margin"] == pytest.approx(0.01 / math.log(2))


def test_a_real_sweep_with_its_wandb_summary_and_view(quick, out, tmp_path, wandb_server):
    path = tmp_path / "real.yaml"
    path.write_text(PRE_POST + "seeds: 2\ntune: {optimizer.lr: [4e-3, 8e-3]}\ntune_extensions: 0")
    for _ in range(2):
        result = shell("sweep", path, *quick)
        assert result.code == 0, result.text
        assert "warning" not in result.text
    by_type = {kind: [] for kind in ("tune", "confirm", "summary")}
    for run_id, run in wandb_server.runs.items():
        by_type[run.fields["jobType"]].append(run_id)
        assert run.fields["groupName"] == "real"
    assert [len(ids) for ids in by_type.values()] == [4, 4, 1]
    summary = wandb_server.runs[by_type["summary"][0]].summary
    assert summary["answer"] == json.loads((out / "sweeps/real/report.json").read_text())["answer"]
    assert summary["verdicts"]["nrows"] == 2
    assert {"plots/forest", "plots/loss", "plots/grad_norm", "plots/rates"} <= set(summary)

    (view,) = wandb_server.views.values()
    section = json.loads(view["spec"])["section"]
    (runset,) = section["runSets"]
    shown = [run_id for run_id in wandb_server.runs if run_id in json.dumps(runset["filters"])]
    assert sorted(shown) == sorted(by_type["confirm"])
    assert [key["name"].removesuffix(".value") for key in runset["grouping"]] == ["arm"]
    panels = [panel["config"] for part in section["panelBankConfig"]["sections"] for panel in part["panels"]]
    assert {"val/loss", "train/loss", "train/grad_norm"} <= {key for panel in panels for key in panel["metrics"]}
    for run in (wandb_server.runs[run_id] for run_id in shown):
        for panel in panels:
            assert {panel["xAxis"], *panel["metrics"]} <= set(run.history[-1])
            assert run.config[panel["groupBy"].removesuffix(".value")] in ("pre", "post")
            assert panel["groupArea"] == "minmax"
