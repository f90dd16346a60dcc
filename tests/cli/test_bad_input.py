import pytest


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("nrom=layernorm", ["nrom", "Did you mean norm?"]),
        ("+nrom=x", ["nrom", "Did you mean norm?"]),
        ("++model.n_layer=3", ["model.n_layer", "model.n_layers?"]),
        ("lr=1e-3", ["optimizer.lr?"]),
        ("norm=layernrom", ["norm", "Did you mean layernorm?"]),
        ("norm=null", ["norm has no option"]),
        ("norm=[rmsnorm,layernorm]", ["one option"]),
        ("stability=[z_loss,qknorm]", ["stability", "qk_norm?"]),
        ("stability=[none,z_loss]", ["none cannot"]),
        ("stability.z_loss.weight=1e-3", ["stability=z_loss"]),
        ("attention.kv_heads=2", ["attention=mha has no", "attention=gqa"]),
        ("preset=llama3 position=alibi position.theta=5", ["position=alibi has no position.theta"]),
        ("position.pairing=halves", ["position.pairing", "'half'"]),
        ("model.n_heads=5", ["model.n_heads=5", "nearest that does is 4"]),
        ("attention=gqa attention.kv_heads=3", ["attention.kv_heads=3", "nearest that does is 2"]),
        ("model.head_dim=15", ["model.head_dim=16"]),
        ("pattern=sliding pattern.window=32", ["pattern.window=32", "31"]),
        ("pattern=strided pattern.stride=31", ["pattern.stride=31", "30"]),
        ("pattern=local_global model.n_layers=3", ["pattern=local_global", "model.n_layers=4"]),
        ("pattern=local_global_nope position=learned", ["puts none there", "position=rope"]),
        ("block=parallel block.shared_norm=false norm_placement=post", ["block.shared_norm"]),
        ("position=partial_rope position.fraction=0.1", ["position.fraction", "0.125"]),
        ("optimizer.lr=0", ["optimizer.lr", "greater than 0"]),
        ("recipe=quiet optimizer.decay=independent", ["weight_decay=1 would erase", "optimizer.decay=coupled"]),
        ("optimizer.lr=nan", ["optimizer.lr", "finite"]),
        ("optimizer.lr=fast", ["optimizer.lr=fast", "number"]),
        ("model.n_layers=true", ["model.n_layers=true"]),
        ("model.bias=[fnn]", ["model.bias", "'ffn'"]),
        ("train.seq_len=abc pattern=sliding", ["train.seq_len=abc"]),
        ("schedule.warmup=100", ["schedule.warmup=100", "train.steps=8"]),
        ("train.device=gpu", ["train.device", "cuda"]),
        ("train.device=cuda:99", ["train.device=cuda:99"]),
        ("attention.kernel=flex", ["attention.kernel=flex"]),
        ("optimizer=muon train.parallel=fsdp", ["train.parallel=ddp"]),
        ("model.d_model=262144", ["too large for memory", "model.d_model"]),
        (
            "train.seq_len=1024 train.batch_size=128 model.n_layers=4096 train.micro_batch_size=null",
            ["too large", "train.micro_batch_size"],
        ),
        ("wandb.mode=online", ["wandb login"]),
        ("wandb.project=a/b", ["wandb.project"]),
        ("data.path=null", ["data.path="]),
        ("data.path=/no/such/file.txt", ["data.path=/no/such/file.txt", "no such"]),
        ("data.encoding=utf9", ["data.encoding=utf9"]),
        ("seed=0,1", ["--multirun"]),
        ("seed=${nothing}", ["nothing"]),
        ("hydra.launcher.retries=0", ["add -m"]),
        ("seed=é", ["seed=é"]),
        ("-m seed=range(0,1000000000)", ["limit is 100,000"]),
        ("-m seed=0,abc,2", ["seed=abc"]),
        ("-m norm=rmsnorm,layernrom", ["Did you mean layernorm?"]),
        ("-m attention=gqa attention.kv_heads=3,5", ["attention.kv_heads=3", "no other cell"]),
        ("-m train.micro_batch_size=1,2", ["no part of a run's identity"]),
        ("-m seed=0,1 hydra.launcher.jobs_per_gpu=2", ["hydra.launcher.jobs_per_gpu has no effect"]),
        ("-m seed=0,1 hydra.launcher.retries=-1", ["hydra.launcher.retries"]),
        ("-m model.d_model=64,262144", ["too large for memory"]),
    ],
)
def test_a_mistake_exits_2_before_any_training(overrides, words, ablate, quick, out):
    result = ablate(*quick, *overrides.split())
    assert result.code == 2, result.text
    assert all(word in result.text for word in words), result.text
    assert len(result.text.partition("error:")[2]) < 900
    assert not list(out.glob("runs/*")) + list(out.glob("sweeps/*"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"\n\n", "empty"),
        (b"too little", "too short"),
        ("café ".encode("cp1252") * 999, "data.encoding"),
        ("plain ".encode("utf-16-le") * 999, "data.encoding"),
    ],
    ids=["empty", "blank", "short", "cp1252", "utf-16"],
)
def test_a_bad_corpus_exits_2(content, words, ablate, quick, tmp_path):
    (tmp_path / "bad.txt").write_bytes(content)
    result = ablate(*quick, f"data.path={tmp_path}/bad.txt")
    assert result.code == 2
    assert words in result.text
    assert "bad.txt" in result.text


def test_train_as_a_command_is_told_that_training_needs_none(ablate):
    result = ablate("train", "size=micro")
    assert (result.code, "leave out 'train'" in result.text) == (2, True), result.text


def test_a_mistyped_command(ablate):
    result = ablate("statsu")
    assert result.code == 2
    assert "Did you mean status?" in result.text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("eval RUN --times 1", "--times: 1 should be from 2 to 1,024"),
        ("eval RUN --times 1025", "--times: 1025 should be from 2 to 1,024"),
        ("eval RUN --tasks piqa --limit 0", "--limit: 0 should be at least 1"),
        ("eval RUN --limit 3", "--limit goes with --tasks"),
        ("eval RUN --tasks piqa --rope yarn", "no effect with --tasks"),
        ("eval RUN --tasks piqa,", "separated by commas"),
        ("sample RUN --top-k 0", "--top-k: 0 should be from 1"),
        ("sample RUN --tokens many", "--tokens: invalid integer value: 'many'"),
        ("sample RUN --temperature nan", "--temperature nan should be 0 or more"),
        ("bench --decode --batches 4,0", "--batches: 0 should be at least 1"),
        ("bench --decode --seconds 0", "--seconds 0.0 should be above 0"),
        ("bench --contexts 64", "--contexts has no effect without --decode"),
        ("clean --y", "unrecognized arguments: --y"),
        ("--resolve", "go with --cfg job"),
    ],
)
def test_a_mistake_in_a_flag_is_named(line, words, ablate):
    result = ablate(*line.split())
    assert result.code == 2
    assert words in result.text
