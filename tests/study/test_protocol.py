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
    monkeypatch.setattr("ablate.study.driving.runs_at_once", lambda: 64)

    def run(content, loss_of, *arguments):
        trained = launch_with(monkeypatch, loss_of)
        (tmp_path / "study.yaml").write_text(
            f"{content}\nseeds: 5" if content and "seeds" not in content else content or ""
        )
        result = ablate(*(["sweep", tmp_path / "study.yaml"] if content else ["-m"]), *quick, *arguments)
        reports = sorted(out.glob("sweeps/*/report.json"), key=lambda path: path.stat().st_mtime)
        result.trained, result.report = trained, reports and strict_json(reports[-1].read_text())
        return result

    return run


def is_post(spec):
    return spec.norm_placement.kind == "post"


def post_wins_at_its_own_rate(spec):
    return 2 + noise(spec) + (bowl(spec, 1e-3) - 0.05 if is_post(spec) else bowl(spec))


def test_tuning_runs_evaluate_only_at_their_end_unless_asked(sweep, quick):
    def periods(*arguments):
        trained = sweep(PRE_POST, post_wins_at_its_own_rate, *arguments).trained
        return {(spec.wandb.job_type, spec.train.eval_every) for spec in trained}

    quick.remove("train.eval_every=null")
    assert periods() == {("tune", None), ("confirm", 2)}
    assert periods("train.eval_every=4", "norm=layernorm") == {("tune", 4), ("confirm", 4)}


def test_each_arm_gets_its_own_rate_and_fresh_paired_seeds(sweep):
    result = sweep(PRE_POST, post_wins_at_its_own_rate)
    assert result.code == 0, result.text
    tuning = [spec for spec in result.trained if spec.wandb.job_type == "tune"]
    confirming = [spec for spec in result.trained if spec.wandb.job_type == "confirm"]
    assert [spec.optimizer.lr for spec in tuning if is_post(spec)] == [4e-3, 8e-3, 1.6e-2, 2e-3, 1e-3, 5e-4]
    assert {(is_post(s), s.seed) for s in confirming} == {(post, seed) for post in (False, True) for seed in range(5)}
    assert all(s.optimizer.lr == pytest.approx(1e-3 if is_post(s) else 8e-3, rel=0.1) for s in confirming)
    assert not {spec.seed for spec in tuning} & {spec.seed for spec in confirming}
    (effect,) = result.report["comparisons"]
    pre, post = ([run["value"] for run in arm["runs"]] for arm in result.report["arms"])
    assert effect["verdict"] == "better"
    low, high = stats.ttest_rel(post, pre).confidence_interval()
    assert effect["interval"][0] < low < high < effect["interval"][1]  # by what tuning may have left
    assert effect["at_baseline_rate"] == pytest.approx(0.4, abs=0.02)  # one shared rate gives the reverse
    assert "post is better than pre" in result.text

    again = sweep(PRE_POST, post_wins_at_its_own_rate)
    assert (again.trained, again.report) == ([], result.report)
    assert "19 runs, of which 19 are done" in sweep(PRE_POST, None, "--dry-run").text
    more = sweep(PRE_POST, post_wins_at_its_own_rate, "seeds=6")
    assert len(more.trained) == 2
    assert "judged before with seeds: 5" in more.text


def test_a_best_rate_that_stays_on_the_edge_withholds_the_verdict(sweep):
    result = sweep(
        PRE_POST + "tune_extensions: 2", lambda spec: 2 + noise(spec) + bowl(spec, 1.0 if is_post(spec) else 8e-3)
    )
    assert max(spec.optimizer.lr for spec in result.trained) == 0.128
    (effect,) = result.report["comparisons"]
    assert (effect["verdict"], effect["reason"]) == (
        "withheld",
        "the best learning rate of post is the highest that was tried",
    )


def test_an_arm_that_diverges_at_every_rate(sweep):
    result = sweep(PRE_POST, lambda spec: None if is_post(spec) else 2 + noise(spec) + bowl(spec))
    assert result.code == 0
    assert min(spec.optimizer.lr for spec in result.trained) == 2.5e-4
    assert "diverged at every learning rate" in result.report["comparisons"][0]["reason"]


def test_a_divergence_makes_the_arm_unstable_however_good_its_survivors(sweep):
    result = sweep(PRE_POST, lambda s: None if is_post(s) and s.seed == 3 else 2 - is_post(s) + noise(s), "tune=none")
    (effect,) = result.report["comparisons"]
    assert (effect["verdict"], effect["interval"]) == ("unstable", None)
    assert effect["reason"] == "1 of 5 runs of post diverged (20%, interval 0.51% to 72%)"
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
    assert report["answer"].startswith("norm_placement=output and stability=qk_norm do better together than their")


def test_a_ladder_gives_the_effect_against_size(sweep):
    def loss(spec):
        return 2 + noise(spec) + is_post(spec) * 0.1 * math.log10(spec.model.n_layers)

    report = sweep(PRE_POST + "ladder: {model.n_layers: [1, 2, 8]}\ntune: none", loss).report
    assert [effect["verdict"] for effect in report["comparisons"]] == ["equivalent", "worse", "worse"]
    (trend,) = report["trends"]
    assert trend["against"] == "params_non_embedding"
    assert trend["interval"][0] < 0.1 < trend["interval"][1] < 0.11
    assert [effect["verdict"] for effect in report["pooled"]] == ["worse"]
    assert report["disagreements"][0]["rungs"] == ["model.n_layers=1", "model.n_layers=8"]
    assert "The rungs disagree: post against pre is equivalent at model.n_layers=1, worse by" in report["answer"]
    assert "With more parameters, post loses ground." in report["answer"]


def test_an_arm_that_fares_alike_along_a_ladder_is_named_once(sweep):
    def loss(spec):
        return 2 + noise(spec) + is_post(spec) * 0.1

    report = sweep(PRE_POST + "ladder: {model.n_layers: [1, 2, 8]}\ntune: none", loss).report
    low, high = report["pooled"][0]["interval"]
    assert report["answer"] == (
        f"Over the 3 rungs, post is worse than pre by 0.1 nats per token (interval {low:.2g} to {high:.2g}). "
        "This is about a typical seed, and not about a rare bad one. "
        "post at model.n_layers=8 gets no worth in compute: the baseline's loss does not fall with more compute."
    )


def test_the_noise_floor_tunes_once_and_uses_other_seeds(sweep):
    result = sweep("noise_floor: 2\nseeds: 3", lambda spec: 2 + noise(spec) + bowl(spec))
    assert sorted(spec.seed for spec in result.trained) == [*range(9), *[1_000_000] * 3]
    assert [effect["verdict"] for effect in result.report["comparisons"]] == ["inconclusive"] * 2


def test_other_overrides_do_not_overwrite_a_report(sweep, out):
    for arguments in ([], ["model.n_layers=2"], ["wandb.project=other"]):
        sweep(PRE_POST, lambda spec: 2 + noise(spec), "tune=none", "seeds=2", *arguments)
    assert [path.name[:6] for path in sorted(out.glob("sweeps/*"))] == ["study", "study-"]


@pytest.mark.parametrize("command", [["sweep", "seeds=3", "tune=none", "match=none"], ["-m", "seed=0,1,2"]])
def test_different_tokenizers_are_compared_in_bits_per_byte(command, ablate, quick, monkeypatch):
    """A loss of 3 nats for a token of several bytes is less than one of 2 for a byte."""
    launch_with(monkeypatch, lambda spec: 2 + noise(spec) + (spec.tokenizer.kind == "bpe"))
    report = json.loads(ablate(*command, "tokenizer=bytes,bpe", "tokenizer.vocab_size=300", *quick, "--json").out)
    assert (report["metric"], report["comparisons"][0]["interval"][1] < 0) == ("val_bits_per_byte", True)
    assert report["margin"] == pytest.approx(0.01 / math.log(2), rel=0.01)


@pytest.mark.thorough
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


def a_close_call(spec):
    return 2 + noise(spec, 0.01) + bowl(spec, 6e-3) + 0.012 * is_post(spec)


def test_raising_a_bound_goes_on_to_the_answer_of_one_whole_sweep(sweep, ablate, out, tmp_path):
    content = PRE_POST + "seeds: auto"
    steps = [sweep(content, a_close_call, *bound) for bound in (["max_seeds=3"], ["budget=18"], [])]
    whole = sweep(content, a_close_call, f"output_dir={tmp_path / 'whole'}")
    expected = json.loads((tmp_path / "whole/sweeps/study/report.json").read_text())
    assert [step.report["ending"] for step in steps] == ["seeds", "budget", "decided"]
    assert [spec.identity() for step in steps for spec in step.trained] == [spec.identity() for spec in whole.trained]
    assert steps[-1].report["comparisons"] == expected["comparisons"]
    assert len(list(out.glob("sweeps/*"))) == 1
    assert "seeds_added" not in steps[-1].report["limit_kinds"]

    (effect,) = json.loads(ablate("report", out, "--json").out)["comparisons"]
    assert effect == expected["comparisons"][0]
    assert [seeds for seeds, _, _ in effect["looks"]][:3] == [2, 3, 5]
    assert whole.text.count("half its width") == len(effect["looks"])
    assert max(len(line) for line in whole.text.splitlines() if "post  " in line) <= 100


def test_a_budget_of_time_ends_a_sweep_between_looks(sweep):
    result = sweep(PRE_POST + "seeds: auto\ntune: none\nbudget: 0.001s", a_close_call)
    assert (result.code, result.report["ending"], len(result.trained)) == (0, "budget", 6)


@pytest.mark.parametrize(("bound", "most_seeds"), [([], 40), (["max_seeds=12"], 10)])
def test_a_sweep_that_is_out_of_budget_says_where_max_seeds_would_end_it(sweep, bound, most_seeds):
    report = sweep(PRE_POST + "seeds: auto\ntune: none\nbudget: 6", a_close_call, *bound).report
    stopped = report["limits"][report["limit_kinds"].index("stopped")]
    assert stopped.endswith(f"To go past {most_seeds} seeds, raise max_seeds too.")


def set_seconds_spent(out, seconds):
    (path,) = out.glob("sweeps/*/sweep.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seconds": seconds}))


def test_a_sweep_that_is_out_of_time_names_a_budget_that_lets_it_go_on(sweep, out):
    study = PRE_POST + "seeds: auto\ntune: none\nmax_seeds: 5\n"
    sweep(study, a_close_call, "budget=0.001s")
    set_seconds_spent(out, 600)
    # Six runs took 100 s each, and the look at five seeds needs four more: 1,000 s in all.
    too_short = sweep(study, a_close_call, "budget=16m")
    assert "The next 4 runs would go past the budget. With budget=17m or more" in too_short.text
    assert not too_short.trained
    assert len(sweep(study, a_close_call, "budget=17m").trained) == 4


def test_a_budget_of_time_allows_for_a_rung_whose_runs_are_longer(sweep, out):
    study = PRE_POST + "seeds: auto\ntune: none\nmax_seeds: 3\n"
    study += "ladder: {a: [train.steps*=1], b: [train.steps*=2], c: [train.steps*=4]}\n"
    study += "predict: {large: [train.steps*=40]}"
    sweep(study, a_close_call, "budget=0.001s")
    set_seconds_spent(out, 1790)
    # The ladder's 18 runs took just under 100 s each. Six more, of ten times the top rung's length, make 130 minutes.
    too_short = sweep(study, a_close_call, "budget=60m")
    assert "The next 6 runs would go past the budget. With budget=130m or more" in too_short.text
    assert not too_short.trained
    assert len(sweep(study, a_close_call, "budget=130m").trained) == 6


def test_conditions_that_disagree_are_named(sweep):
    def loss(spec):
        return 2 + noise(spec) + is_post(spec) * (0.1 if spec.optimizer.kind == "muon" else -0.05)

    report = sweep(PRE_POST + "across: {optimizer: [adamw, muon]}\ntune: none", loss).report
    assert report["pooled"][0]["difference"] == pytest.approx(0.025, abs=0.004)
    assert "The conditions disagree: post against pre is better by" in report["answer"]


def test_a_screened_sweep_corrects_only_for_the_arms_that_it_keeps(sweep):
    def loss(spec):
        return 2 + noise(spec) + bowl(spec) - 0.1 * (spec.activation.kind == "gelu")

    report = sweep("one_factor: {activation: [relu, gelu, geglu, reglu]}\nscreen: 1", loss).report
    assert [effect["verdict"] for effect in report["comparisons"]] == ["withheld", "better", "withheld", "withheld"]
    assert report["confidence"] == 0.95


def test_the_report_of_a_search_over_two_keys_names_the_setting(sweep):
    def loss(spec):
        return 2 + noise(spec) + bowl(spec) + (spec.optimizer.weight_decay - 0.2) ** 2 + 0.3 * is_post(spec)

    report = sweep(PRE_POST + "tune: {optimizer.lr: auto, optimizer.weight_decay: [0, 0.5]}", loss).report
    assert report["comparisons"][0]["verdict"] == "worse"
    assert all(
        arm["tuning"]["setting"]["optimizer.weight_decay"] == pytest.approx(0.2, abs=0.08) for arm in report["arms"]
    )
