"""Tokens and text are read as they were written, or refused by name."""

import json
import os

import numpy as np
import pytest
import torch
from support import held_out_of, job_for, randomize, record, run_folders
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ablate as library
from ablate.data.hub import Hub
from ablate.errors import UsageError
from ablate.execute.run import run

DOCUMENTS = [f"Document {index} has a few words of its own. " * 5 + "End" for index in range(120)]


@pytest.fixture
def corpus_of(out):
    return lambda *overrides: job_for("size=micro", f"output_dir={out}", *overrides).corpus


def all_ids(corpus):
    return [*corpus.train[:].tolist(), *held_out_of(corpus).tolist()]


@pytest.mark.parametrize(("vocab_size", "dtype"), [(50257, "<u2"), (65536, "<u2"), (65537, "<u4"), (100278, "<u4")])
def test_a_raw_files_width_follows_the_vocabulary(vocab_size, dtype, corpus_of, tmp_path):
    ids = np.random.default_rng(0).integers(vocab_size, size=6000).astype(dtype)
    ids.tofile(path := tmp_path / "train.bin")
    assert all_ids(corpus_of("data=tokens", f"data.path={path}", f"data.vocab_size={vocab_size}")) == ids.tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "vocab_size"),
    [("wide.bin", "uint32", 50257), ("narrow.bin", "uint16", 100278), ("headerless.npy", "uint32", 100278)],
)
def test_a_width_in_doubt_is_refused_until_it_is_named(name, dtype, vocab_size, corpus_of, tmp_path):
    ids = np.random.default_rng(0).integers(50257, size=6000).astype(dtype)
    ids.tofile(path := tmp_path / name)
    overrides = ["data=tokens", f"data.path={path}", f"data.vocab_size={vocab_size}"]
    with pytest.raises(UsageError, match=r"data\.dtype"):
        corpus_of(*overrides)
    assert all_ids(corpus_of(*overrides, f"data.dtype={dtype}")) == ids.tolist()


def test_a_token_file_that_is_rewritten_after_planning_gives_no_result(out, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "train.bin"
    rng.integers(200, size=6000).astype("<u2").tofile(path)
    tokens = ["data=tokens", f"data.path={path}", "data.vocab_size=200"]
    job = job_for("size=micro", "train.steps=2", f"output_dir={out}", *tokens)
    rng.integers(200, size=6000).astype("<u2").tofile(path)
    os.utime(path, (0, 0))
    with pytest.raises(UsageError, match="has changed"):
        run(job)
    assert "finished" not in [record(folder)["status"] for folder in run_folders(out)]


def byte_tokenizer(kind):
    """Each token is one byte, so every Chinese character is cut in three."""
    if kind == "byte level":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_cut_characters_count_as_the_bytes_that_they_have(kind, corpus_of, tmp_path):
    tokenizer = byte_tokenizer(kind)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    np.save(path := tmp_path / "train.npy", tokenizer.encode("天地玄黄宇宙洪荒日月盈昃辰宿列张" * 2000).ids)
    corpus = corpus_of(
        "data=tokens", f"data.path={path}", f"tokenizer={tmp_path}/tokenizer.json", "data.val_bytes=1100"
    )
    assert corpus.val_tokens_per_byte == 1


def write_texts(folder):
    folder.mkdir(parents=True)
    for index, text in enumerate(DOCUMENTS):
        (folder / f"{index:03}.txt").write_text(text)


@pytest.mark.parametrize("pattern", ["", "/**/*.txt"])
def test_links_that_lead_in_a_circle_end(pattern, corpus_of, tmp_path):
    write_texts(books := tmp_path / "books")
    clean = corpus_of("data=text", f"data.path={books}").hash
    for name in ("self", "again"):
        (books / name).symlink_to(books)
    assert corpus_of("data=text", f"data.path='{books}{pattern}'").hash == clean
    (other := tmp_path / "other").mkdir()
    (books / "there").symlink_to(other)
    (other / "back").symlink_to(books)
    with pytest.raises(UsageError, match="cycle of links"):
        corpus_of("data=text", f"data.path='{books}{pattern}'")


def test_the_working_folder_is_the_same_data_the_second_time(ablate, tmp_path, monkeypatch):
    write_texts(tmp_path / "books")
    monkeypatch.chdir(tmp_path / "books")
    command = ["size=micro", "data=text", "data.path=.", "train.steps=1"]
    assert ablate(*command).code == 0
    assert "Already finished" in ablate(*command).text


@pytest.mark.parametrize("has_splits", [False, True])
def test_a_saved_dataset_is_read_by_following_the_advice(has_splits, ablate, corpus_of, out, tmp_path):
    import datasets

    saved = datasets.Dataset.from_dict({"text": DOCUMENTS})
    (datasets.DatasetDict({"train": saved}) if has_splits else saved).save_to_disk(folder := tmp_path / "saved")
    for source in ("text", "jsonl", "parquet"):
        refusal = ablate("prepare", f"data={source}", f"data.path={folder}", f"output_dir={out}")
        assert (refusal.code, f"data=hub data.name={folder}" in refusal.text) == (2, True), refusal.text
    write_texts(tmp_path / "books")
    plain = corpus_of("data=text", f"data.path={tmp_path}/books")
    assert all_ids(corpus_of("data=hub", f"data.name={folder}")) == all_ids(plain)


def test_a_stream_that_fails_late_goes_on_from_there(corpus_of, out, tmp_path, monkeypatch):
    import datasets

    (folder := tmp_path / "dataset").mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    seen, outages = [], [100]

    def fetch(row):
        if DOCUMENTS.index(row["text"]) in outages:
            raise ConnectionError("reset by peer")
        seen.append(DOCUMENTS.index(row["text"]))
        return row

    stream = datasets.Dataset.from_dict({"text": DOCUMENTS}).to_iterable_dataset(num_shards=12)
    monkeypatch.setattr(Hub, "_open", lambda self, split: stream.map(fetch))
    monkeypatch.setattr("ablate.data.hub._ROWS_BETWEEN_MARKS", 30)
    with pytest.raises(UsageError, match="100 rows that arrived are kept"):
        corpus_of("data=hub", f"data.name={folder}")
    seen.clear()
    outages.clear()
    assert all_ids(corpus_of("data=hub", f"data.name={folder}")) == all_ids(
        corpus_of("data=jsonl", f"data.path={folder}")
    )
    assert min(seen) >= 80
    assert not list(out.glob("cache/downloads/*"))


@pytest.mark.parametrize("position", ["learned", "sinusoidal", "rope", "alibi"])
@torch.no_grad()
def test_with_restarted_positions_a_document_is_the_same_anywhere_in_a_row(position):
    masked = ["size=micro", f"position={position}", "model.mask_documents=true"]
    model = randomize(library.build_model([*masked, "model.restart_positions=true"]))
    document, before = torch.tensor([[255, *b"the second one"]]), torch.tensor([[255, *b"a first"]])
    packed = torch.cat([before, document], 1)
    alone = randomize(library.build_model(masked))(document)
    torch.testing.assert_close(model(packed)[:, before.shape[1] :], alone, atol=2e-5, rtol=0)


def test_restarting_positions_needs_the_mask():
    with pytest.raises(UsageError, match="mask_documents"):
        library.build_model(["size=micro", "model.restart_positions=true"])
