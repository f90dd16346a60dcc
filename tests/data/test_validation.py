"""What is scored of a held-out text: where it is cut, what comes before it, and which near copies are left out."""

import json
import random
import string
from itertools import pairwise

import numpy as np
import pytest
from support import held_out_of, job_for

from ablate.data import near_copies
from ablate.data.codecs import ByteCodec, LibraryCodec
from ablate.data.held_out import HeldOut
from ablate.data.tasks import IGNORE
from ablate.data.text import stretches
from ablate.data.validation import Validation


def prose(rng, words, letters=string.ascii_lowercase + "é"):
    return " ".join("".join(rng.choices(letters, k=rng.randint(1, 9))) for _ in range(words))


def cached(documents):
    return np.frombuffer(b"".join(b"\xff" + document.encode() for document in documents), np.uint8)


def validation_of(ids, amount, *, skip=0, times=1, copies=(), codec=None):
    return Validation(HeldOut(ids, True, 255, amount, skip, copies=copies), codec or ByteCodec(), times)


def places(validation):
    return {place for piece in validation.pieces for place in range(piece.start, piece.stop)}


def random_case(seed):
    rng = random.Random(seed)
    words = rng.choice([4, 60, 3000])
    ids = cached(prose(rng, rng.randint(1, words)) for _ in range(rng.randint(6000, 20000) // words))
    edges = sorted(rng.sample(range(len(ids)), 2 * rng.choice([0, 3])))
    return rng, ids, tuple(zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_each_scored_byte_is_a_target_once_and_after_the_text_that_is_really_before_it(seed):
    rng, ids, copies = random_case(seed)
    validation = validation_of(ids, rng.choice([1024, 9000, 10**6]), copies=copies)
    text, rows = ids.tobytes(), validation.rows(rng.choice([7, 32, 200]))
    scored = rows.targets != IGNORE
    assert bytes(rows.targets[scored].tolist()) == b"".join(text[start:stop] for start, stop, _, _ in validation.pieces)
    assert 255 not in rows.targets
    seen = [0] * len(validation.pieces)
    for inputs, pieces in zip(rows.inputs, rows.pieces, strict=True):
        for position in np.flatnonzero(pieces >= 0):
            seen[pieces[position]] += 1
        place = validation.pieces[pieces[position]].start + seen[pieces[position]] - 1
        assert bytes(inputs[: position + 1].tolist()) == text[place - position - 1 : place]
    for start, stop, _, _ in validation.pieces:
        assert text[start - 1] == 255 or text[start] == ord(" ")
        assert stop == len(text) or text[stop] in b" \xff"


@pytest.mark.parametrize("seed", range(12))
def test_more_text_holds_the_usual_text_and_what_is_skipped_to_is_new(seed):
    rng, ids, _ = random_case(seed)
    amount = rng.randint(1024, len(ids) // 6)
    usual, more, most = (validation_of(ids, amount, times=times) for times in (1, 2, 1000))
    assert places(usual) < places(more) < places(most)
    assert len(places(usual)) == pytest.approx(amount, rel=0.15)
    assert len(places(most)) == pytest.approx(len(ids) / 2, rel=0.1)
    assert not places(usual) & places(validation_of(ids, 1024, skip=amount))
    assert not places(most) & places(validation_of(ids, amount, skip=most.held_out.reach(1000), times=4))
    assert {place * 8 // len(ids) for place in places(usual)} == set(range(8))
    first_scored = {place for span in stretches(len(ids), amount) for place in range(span.start, span.stop)}
    later = validation_of(ids, 1024, skip=usual.held_out.amount_past_first_scoring(amount))
    assert not first_scored & places(later)


def test_tokens_have_as_much_context_as_in_training():
    rows = validation_of(cached([prose(random.Random(0), 40_000)]), 8192).rows(128)
    by_quarter = (rows.targets != IGNORE).reshape(-1, 4, 32).sum((0, 2))
    assert by_quarter / by_quarter.sum() == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize("kind", ["byte level", "leading space", "no spaces"])
def test_a_stretch_has_the_tokens_that_it_has_in_its_whole_document(kind):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    text = prose(random.Random(0), 6000, "abcé").replace(" ", "天" if kind == "no spaces" else " ")
    tokenizer = Tokenizer(models.BPE())
    if kind == "leading space":  # as Llama 2's has, which adds a space before any text
        tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text[start : start + 99] for start in range(0, len(text), 99)], trainer)
    ids, codec = cached([text]), LibraryCodec(tokenizer.to_str(), "test")
    by_pairs, by_bytes = validation_of(ids, 2048, codec=codec), validation_of(ids, 2048)
    assert (by_pairs.hash, places(by_pairs), by_pairs.bytes) == (by_bytes.hash, places(by_bytes), by_bytes.tokens)
    whole = "".join(map(chr, tokenizer.encode(text).ids))
    for stretch in by_pairs.stretches[1:]:
        assert codec.decode(stretch.tokens.tolist()).encode() == ids[stretch.start : stretch.stop].tobytes()
        with_context = [*by_pairs.context(stretch.start, 20), *stretch.tokens]
        assert kind == "no spaces" or "".join(map(chr, with_context)) in whole


@pytest.mark.parametrize(("documents", "are_whole"), [(1, False), (4, False), (24, True), (900, True)])
def test_a_block_is_of_whole_documents_where_there_are_enough(documents, are_whole):
    rng = random.Random(0)
    ids = cached(prose(rng, 9000 // documents) for _ in range(documents))
    validation = validation_of(ids, 16384)
    _, losses = validation.scored("val", "", np.ones(len(validation.pieces)))
    true_documents = np.cumsum(ids == 255)[losses.start]
    assert np.array_equal(np.diff(losses.document) > 0, np.diff(true_documents) > 0)
    assert len(set(losses.block)) == (24 if documents == 24 else 32)
    assert (len(set(zip(losses.document, losses.block, strict=True))) == len(set(losses.document))) == are_whole


def test_the_blocks_give_the_error_over_draws_of_the_text():
    """Documents differ in length and in difficulty. The reference is the spread of the loss over 100 corpora."""
    rng, values, variances = np.random.default_rng(0), [], []
    for _ in range(100):
        sizes = rng.integers(4, 60, 100)
        validation = validation_of(cached("a" * size for size in sizes), 10**6)
        of_document = rng.normal(2, 0.5, 100)[
            np.searchsorted(np.cumsum(sizes + 1), [p.start for p in validation.pieces])
        ]
        scoring, _ = validation.scored("val", "", of_document * [piece.tokens for piece in validation.pieces])
        by_text = scoring.by_block(per_byte=False)
        assert np.mean(by_text) == pytest.approx(scoring.loss, abs=1e-12)
        values.append(scoring.loss)
        variances.append(np.var(by_text, ddof=1) / len(by_text))
    assert np.mean(variances) ** 0.5 == pytest.approx(np.std(values), rel=0.2)


def edited(rng, text):
    """One word in 40 is replaced."""
    return " ".join(prose(rng, 1) if index % 40 == 39 else word for index, word in enumerate(text.split()))


@pytest.fixture
def texts(tmp_path):
    """Held out: new documents, edited copies, and a long document that quotes the training text in its middle."""
    rng = random.Random(0)
    train = [prose(rng, 800) for _ in range(40)]
    new = [prose(rng, 300) for _ in range(8)]
    copies = [edited(rng, document) for document in train[:3]]
    quoting = [prose(rng, 1500), train[9], prose(rng, 1500)]
    for name, documents in (("train", train), ("val", [*new[:4], *copies, *new[4:], " ".join(quoting)])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        cached(documents).tofile(tmp_path / f"{name}.bin")
    return new, copies, quoting


@pytest.mark.parametrize("source", ["jsonl", "tokens", "val_sets"])
@pytest.mark.parametrize("block", [1 << 18, 30_000])
def test_near_copies_of_the_training_text_are_not_scored(source, block, texts, tmp_path, out, monkeypatch):
    monkeypatch.setattr(near_copies, "_BLOCK", block)
    monkeypatch.setattr(near_copies, "_WORTH_KEEPING", 0)
    data = {
        "jsonl": "data=jsonl data.path=@train.jsonl data.val_path=@val.jsonl",
        "tokens": "data=tokens data.dtype=uint8 data.path=@train.bin data.val_path=@val.bin",
        "val_sets": "data=jsonl data.path=@train.jsonl data.val_fraction=0.001 val_sets.other=@val.jsonl",
    }[source].replace("@", f"{tmp_path}/")
    overrides = ["size=micro", f"output_dir={out}", "data.val_bytes=999999", *data.split()]
    job = job_for(*overrides)
    validation = job.validations["val/other" if source == "val_sets" else "val"]
    scored = bytes(validation.scored_tokens().tolist()).decode(errors="ignore")
    new, copies, (before, quoted, after) = texts
    assert all(text in scored for text in [*new, before[:-1100], after[1100:]])
    assert not any(text[:60] in scored or text[-60:] in scored for text in [*copies, quoted[1100:-1100]])
    copied = sum(len(text.encode()) for text in [*copies, quoted]) / len(validation.held_out.ids)
    assert validation.copied_share == pytest.approx(copied, abs=0.03)

    monkeypatch.setattr(near_copies, "find_near_copies", None)
    assert job_for(*overrides).scored_texts == job.scored_texts


@pytest.mark.parametrize("vocab_size", [3000, 200_000])
def test_near_copies_are_found_among_tokens_of_any_vocabulary(vocab_size, tmp_path, out):
    rng = np.random.default_rng(0)
    train, val = rng.integers(vocab_size, size=50_000), rng.integers(vocab_size, size=16_384)
    val[4096:8192] = train[777 : 777 + 4096]
    val[4096:8192:200] = 5
    np.save(tmp_path / "train.npy", train)
    np.save(tmp_path / "val.npy", val)
    job = job_for(
        "size=micro", f"output_dir={out}", "data=tokens", f"data.path={tmp_path}/*.npy", f"data.vocab_size={vocab_size}"
    )
    assert job.corpus.validation.held_out.copies == ((4096, 8192),)


def test_an_edited_token_file_is_searched_again(texts, tmp_path, out, monkeypatch):
    monkeypatch.setattr(near_copies, "_WORTH_KEEPING", 0)
    data = ["size=micro", f"output_dir={out}", "data=tokens", "data.dtype=uint8", f"data.path={tmp_path}/*.bin"]
    assert job_for(*data).corpus.validation.held_out.copies
    cached([prose(random.Random(5), 9000)]).tofile(tmp_path / "train.bin")
    assert not job_for(*data).corpus.validation.held_out.copies


def test_a_large_held_out_text_is_sampled_more_thinly(monkeypatch):
    monkeypatch.setattr(near_copies, "_MOST_SHINGLES", 1000)
    ids = cached([prose(random.Random(0), 20_000)])
    places, _ = near_copies._Sampler.for_texts(len(ids), 0, 256).sample(ids, 0, len(ids))
    assert 800 < len(places) < 1150
    assert max(later - earlier for earlier, later in pairwise(places)) < len(ids) / 50


def test_text_that_is_all_alike_is_scored_all_the_same_and_the_run_says_so(ablate, quick, tmp_path):
    (tmp_path / "alike.txt").write_text("The same words come round again and again. " * 999)
    overrides = [*quick, f"data.path={tmp_path}/alike.txt", "train.steps=1"]
    assert job_for(*overrides).corpus.val_tokens > 900
    assert "100% of the text nearly repeats training text, and is scored since" in ablate(*overrides).text


def test_the_end_of_one_document_is_scored_with_no_false_start(quick):
    corpus = job_for(*quick, "data.val_bytes=999999").corpus
    inputs = corpus.validation.rows(32).inputs
    assert 255 not in inputs
    assert bytes(inputs[0].tolist()) in bytes(corpus.train[len(corpus.train) - 32 :]) + bytes(held_out_of(corpus))
