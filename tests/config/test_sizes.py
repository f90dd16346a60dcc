"""What a size for GPUs brings: its text, its tokenizer and its learning rate. No test reaches the hub."""

import itertools
import json
import random

import pytest
from support import ROOT, job_for, options
from synthetic import launch_with

import ablate as library
from ablate.config.composer import Composer
from ablate.config.planner import Planner
from ablate.data.hub import Hub
from ablate.testing import simulate

FINEWEB, GPT2 = "HuggingFaceFW/fineweb-edu", "openai-community/gpt2"
GLOBAL = "# @package _global_\n"
FILES = {
    "chooses_size": "defaults: [config, {override size: 124m}, _self_]",
    "chooses_both": "defaults: [config, {override data: jsonl}, {override size: 124m}, _self_]",
    "copy": (ROOT / "conf/config.yaml").read_text().replace("- data: stdlib", "- data: csv"),
    "experiment/large": GLOBAL + "defaults: [{override /size: 10m}]",
    "experiment/bytes": GLOBAL + "defaults: [{override /tokenizer: bytes}]",
    "experiment/mistyped": GLOBAL + "defaults: [{override /data: text}, _self_]\ndata: {pth: books}",
    "size/deeper": GLOBAL + "defaults: [124m, _self_]\nmodel: {n_layers: 16}",
    "preset/own_text": GLOBAL + "defaults: [{override /data: parquet}]",
    "data/shards": "defaults: [tokens, _self_]\nvocab_size: 300",
}
# As small as a model with the default data can be. It asks for 50 kB.
SHORT = ["size=10m", "train.steps=10", "train.batch_size=4", "train.seq_len=250", "tokenizer.vocab_size=300"]
SHORT += ["model.d_model=32", "model.n_heads=2", "model.n_layers=1", "train.device=cpu"]


@pytest.fixture(scope="module")
def conf(tmp_path_factory):
    conf = tmp_path_factory.mktemp("conf")
    for name, text in FILES.items():
        (conf / name).parent.mkdir(exist_ok=True)
        (conf / f"{name}.yaml").write_text(text)
    return conf


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """The requests that were made, each of which fails."""
    requests = []

    def fail(*arguments, **keywords):
        requests.append(arguments)
        raise ConnectionError("no route")

    monkeypatch.setattr(Hub, "_open", fail)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    return requests


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr("ablate.study.pace.matrix_rate", lambda runtime, width: 1e11)
    monkeypatch.setattr("ablate.bench.throughput.matrix_rate", lambda runtime: 1e11)


def text_of(spec):
    return tuple(getattr(option, "name", option.kind) for option in (spec.data, spec.tokenizer))


@pytest.mark.parametrize(
    ("primary", "overrides", "text"),
    [
        *((None, f"size={size}", ("stdlib", "bytes")) for size in ("micro", "tiny")),
        *((None, f"size={size}", (FINEWEB, "bpe")) for size in ("10m", "40m")),
        *((None, f"size={size} preset=llama3", (FINEWEB, GPT2)) for size in ("124m", "350m", "1b")),
        (None, "size=124m data=text", ("text", GPT2)),
        (None, "size=124m tokenizer=bytes", (FINEWEB, "bytes")),
        (None, "size=10m data=stdlib tokenizer=some/model", ("stdlib", "some/model")),
        (None, "size=124m data=tokens", ("tokens", "bytes")),
        (None, "size=10m data=tokens tokenizer=gpt2", ("tokens", GPT2)),
        (None, "size=10m data=shards", ("tokens", "bytes")),
        (None, "size=1b data=recall", ("recall", "bytes")),
        (None, "+experiment=large", (FINEWEB, "bpe")),
        (None, "+experiment=bytes size=1b", (FINEWEB, "bytes")),
        (None, "size=deeper", (FINEWEB, GPT2)),
        (None, "size=deeper data=hops", ("hops", "bytes")),
        (None, "size=40m preset=own_text", ("parquet", "bpe")),
        ("chooses_size", "", (FINEWEB, GPT2)),
        ("chooses_size", "size=tiny", ("stdlib", "bytes")),
        ("chooses_both", "", ("jsonl", GPT2)),
        ("copy", "size=10m", ("csv", "bpe")),
        ("copy", "size=10m preset=own_text", ("parquet", "bpe")),
    ],
)
def test_a_size_brings_what_nothing_else_names(primary, overrides, text, conf):
    planner = Planner(Composer(str(conf), primary))
    for lines in itertools.permutations(overrides.split()):
        assert text_of(planner.spec(lines)) == text


def test_a_size_hides_no_mistake_in_a_file(conf):
    with pytest.raises(library.UsageError, match="unknown key 'pth'"):
        Planner(Composer(str(conf))).spec(["size=10m", "+experiment=mistyped"])


def runs_of(sweep):
    asked = []
    simulate({"arms": {"a": [], "b": ["position.theta=1000"]}, "seeds": 2} | sweep, lambda run: asked.append(run) or 3)
    return asked


def test_a_ladder_of_sizes_has_the_text_of_its_largest():
    sizes = {"ladder": {"size": ["124m", "tiny", "10m"]}, "tune": "none"}
    assert {(run.config.data.name, run.config.tokenizer.name) for run in runs_of(sizes)} == {(FINEWEB, GPT2)}
    named = runs_of(sizes | {"base": ["data=stdlib", "tokenizer=bytes"]})
    assert {(run.config.data.kind, run.config.tokenizer.kind) for run in named} == {("stdlib", "bytes")}


def test_arms_of_different_budgets_read_one_stream():
    arms = {"a": [], "longer": ["train.steps=9000"], "in fewer steps": ["train.batch_size=256"]}
    runs = runs_of({"base": ["size=10m"], "arms": arms, "tune": "none"})
    assert {run.config.data.max_tokens for run in runs} == {9000 * 64 * 512}


def rate_of(*overrides):
    return Composer.bundled().values(overrides)["optimizer"]["lr"]


@pytest.mark.parametrize("size", ["10m", "40m", "124m", "350m", "1b"])
def test_the_rate_is_well_below_the_published_fit_at_any_batch(size):
    """Porian et al. 2024 fit the best rate and batch. At `10m` their rate is past the cliff."""
    for batch_size in (1, 32, 64, 512, 8192):
        values = Composer.bundled().values([f"size={size}", f"train.batch_size={batch_size}"])
        relative = 12 * values["model"]["n_layers"] * values["model"]["d_model"] ** 2 / 108e6
        batch_ratio = batch_size * values["train"]["seq_len"] / (327_680 * relative ** (2 / 3))
        fitted = 0.0047 * relative ** (-1 / 3) * min(1, batch_ratio) ** 0.5
        assert 1 / 8 < values["optimizer"]["lr"] / fitted < 1 / 3


@pytest.mark.parametrize("base", options("size"))
def test_under_mup_the_rate_is_the_base_models(base):
    values = Composer.bundled().values([f"size={base}"])
    as_base = ["parametrization=completep", f"parametrization.base_width={values['model']['d_model']}"]
    assert rate_of("size=1b", *as_base) == rate_of(f"size={base}")
    batch = [f"train.{key}={values['train'][key]}" for key in ("batch_size", "seq_len")]
    assert rate_of("size=1b", *as_base, *batch) == rate_of(f"size={base}")
    assert rate_of("size=1b", *as_base, *batch, f"train.batch_size={values['train']['batch_size'] // 4}") == (
        pytest.approx(rate_of(f"size={base}") / 2)
    )


# As release 43c3a16 gave them, with neither the tokenizer nor the rate named.
@pytest.mark.parametrize(
    ("size", "rate", "standard", "mup"),
    [
        ("10m", "2e-3", "0210c12f2e48", "f4a092ec138b"),
        ("40m", "1.5e-3", "ab725bc127df", "8a16926ca249"),
        ("124m", "1e-3", "b9606d4e4ba6", "d025bc951e78"),
        ("350m", "6e-4", "d1bcf467dfe1", "88b5682a2ecf"),
        ("1b", "4e-4", "5560d389424a", "1aa6ac6f8a51"),
    ],
)
def test_stored_runs_are_found_when_their_values_are_named(size, rate, standard, mup, tmp_path, out):
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices("abcdefg ", k=20_000)))
    given = [f"size={size}", "data=text", f"data.path={tmp_path}/text.txt", "train.batch_size=2", f"output_dir={out}"]
    given += ["tokenizer=bytes", f"optimizer.lr={rate}"]
    assert (job_for(*given).hash, job_for(*given, "parametrization=mup").hash) == (standard, mup)


def test_what_needs_no_text_needs_no_network(ablate, out, no_network):
    def document(*arguments):
        result = ablate(*arguments, "size=124m", f"output_dir={out}", "--json")
        assert result.code == 0, result.text
        return json.loads(result.out)

    assert document("describe", "preset=gpt2")["params"] == 124_439_808
    plan = document("sweep", "norm=rmsnorm,layernorm", "seeds=2", "worth=true", "--dry-run")
    assert plan["download_bytes"] == round(2 * 4800 * 512 * 1024 * 5 / 0.95)
    assert 0.99 < plan["epochs"] <= 1
    small = ["model.n_layers=1", "model.d_model=16", "model.n_heads=2", "train.batch_size=1", "train.seq_len=8"]
    assert document("bench", *small, "train.compile=false", "--seconds=0.001")["params"] > 2 * 50_257 * 16
    assert no_network == []


@pytest.mark.parametrize("command", [[], ["-m", "norm=rmsnorm,layernorm"], ["sweep", "norm=rmsnorm,layernorm"]])
def test_with_no_network_it_says_what_to_type(command, ablate, out, no_network):
    result = ablate(*command, "size=10m", f"output_dir={out}")
    assert (result.code, len(no_network)) == (2, 1)
    assert result.text.index("up to 1.03GB of text") < result.text.index("data=text data.path=FILE")


def test_a_sweep_is_checked_before_it_downloads(ablate, out, no_network):
    result = ablate("sweep", "norm=rmsnorm,layernorm", "size=10m", "data.max_tokens=1e7", f"output_dir={out}")
    assert (result.code, "raise data.max_tokens" in result.text, no_network) == (2, True, [])


def test_a_sweep_downloads_once_and_its_plan_then_finds_its_runs(ablate, out, monkeypatch):
    import datasets

    rng = random.Random(0)
    rows = datasets.Dataset.from_dict({"text": ["".join(rng.choices("abcdefg ", k=500)) for _ in range(400)]})
    opened = []
    monkeypatch.setattr(Hub, "_open", lambda self, split: opened.append(self.name) or rows.to_iterable_dataset())
    monkeypatch.setattr("ablate.report.write.draw_all", lambda report, curves: {})
    trained = launch_with(monkeypatch, lambda spec: 3 + rng.random() / 100)
    command = ["sweep", "position=rope,none", *SHORT, "seeds=2", "tune=none", "worth=true", f"output_dir={out}"]
    result = ablate(*command)
    assert (result.code, opened) == (0, [FINEWEB]), result.text
    plan = json.loads(ablate(*command, "--dry-run", "--json").out)
    assert (plan["done"], plan["runs"], plan["download_bytes"]) == (len(trained), len(trained), 0)
    assert plan["epochs"] < 1
