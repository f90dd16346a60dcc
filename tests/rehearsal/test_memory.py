"""The estimate of memory against torch's own allocator, and what follows from it."""

import pytest
import torch
from stage import fake_ranks, on_a_card, planned, rehearse
from support import only_run, options, record

from ablate.errors import UsageError
from ablate.training.device.ranks import Ranks

GPT2_VOCABULARY = "data.vocab_size=50257"


@pytest.fixture(autouse=True)
def no_initial_weights(monkeypatch):
    """Drawing a billion of them would take longer than the rest."""
    monkeypatch.setattr("ablate.model.init.Init.apply", lambda *arguments: None)


def assert_is_estimated(result):
    assert result.estimate == pytest.approx(result.peak, rel=0.15)
    print(f"micro-batch {result.runtime.micro_batch}: {result.estimate / 2**30:.2f} for {result.peak / 2**30:.2f} GiB")


@pytest.mark.parametrize("size", options("size"))
@on_a_card
def test_every_size_fits_an_h100_as_estimated(size, data):
    vocabulary = [] if size in ("micro", "tiny") else [GPT2_VOCABULARY]
    assert_is_estimated(rehearse(*data, *vocabulary, f"size={size}", decodes=False))


@pytest.mark.parametrize(
    ("card", "overrides"),
    [
        ("3090", "size=350m"),
        ("3090", "size=1b train.activation_checkpointing=true"),
        ("t4", "size=124m"),
        ("t4", "size=124m train.precision=fp16"),
        ("a100", "size=1b optimizer=muon"),
        ("a100", "size=350m pattern=hybrid_deltanet"),
        ("a100", "size=350m pattern=hybrid"),
        ("a100", "size=124m attention=kda"),
        ("h100", "size=350m ffn=moe model.loops=2"),
        ("a100", "size=350m ffn=moe"),
        ("a100", "size=350m residual=hyper"),
        ("a100", "size=350m residual=attention objective=multi_token"),
        ("a100", "size=350m attention.kernel=dense"),
        ("a100", "size=350m norm_placement=double stability=qk_norm"),
    ],
)
@on_a_card
def test_auto_fits_a_smaller_card_eagerly(card, overrides, data):
    settings = [GPT2_VOCABULARY, "train.batch_size=32", "train.compile=false"]
    result = rehearse(*data, *settings, *overrides.split(), decodes=False)
    assert 1 <= result.runtime.micro_batch < 32
    assert_is_estimated(result)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "fsdp train.bf16_gather=true train.reduce_once=true"])
@on_a_card
def test_a_rank_among_eight_is_estimated(parallel, data):
    settings = [GPT2_VOCABULARY, "size=350m", "train.batch_size=64", "train.micro_batch_size=4", "train.compile=false"]
    with fake_ranks(8) as ranks:
        overrides = [*data, *settings, *f"train.parallel={parallel}".split()]
        assert_is_estimated(rehearse(*overrides, ranks=ranks, decodes=False, may_wait=True))


@pytest.mark.parametrize("card", ["3090"])
@on_a_card
def test_what_cannot_fit_is_refused_before_anything_is_allocated(card, data):
    large = [*data, GPT2_VOCABULARY, "size=1b"]
    with pytest.raises(UsageError, match=r"activation_checkpointing=true, or train\.parallel=fsdp"):
        planned(*large)
    assert torch.cuda.max_memory_allocated() == 0
    assert planned(*large, "train.parallel=fsdp", ranks=Ranks(size=4))[1].micro_batch > 1


@on_a_card
def test_null_is_no_limit_and_runs_that_share_a_card_share_its_memory(data):
    settings = [*data, GPT2_VOCABULARY, "size=124m"]
    assert planned(*settings, "train.micro_batch_size=null")[1].micro_batch == 512
    assert [planned(*settings, runs_on_device=runs)[1].micro_batch for runs in (1, 4)] == [128, 16]


@pytest.mark.parametrize("card", ["t4"])
@on_a_card
def test_a_single_run_that_runs_out_goes_on_with_less(card, ablate, data, out):
    settings = ["size=124m", "train.batch_size=64", "train.micro_batch_size=null", "train.compile=false"]
    result = ablate(*data, *settings, "model.n_layers=8", "train.steps=2")
    assert result.code == 0, result.text
    assert "Retrying with train.micro_batch_size=32" in result.text
    assert record(only_run(out))["micro_batch"] == 16


@on_a_card
def test_probes_hold_neither_all_scores_nor_a_copy_of_the_weights(data):
    long = [*data, "size=1b", "model.n_layers=6", "train.seq_len=8192", "train.batch_size=1", "pattern=sliding"]
    # With checkpointing the step itself needs little beside the weights, so the probes' memory shows.
    result = rehearse(*long, "train.compile=false", "train.activation_checkpointing=true", decodes=False)
    assert_is_estimated(result)
