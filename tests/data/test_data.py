import random

import numpy as np
import pytest
from support import held_out_of, job_for

from ablate.data.batches import _keys, shuffled, training_batch
from ablate.data.sources import Stdlib


@pytest.fixture
def prepared(quick):
    return lambda path, *more: job_for(*quick, f"data.path='{path}'", *more).corpus


def documents(tokens):
    return bytes(tokens[:]).split(b"\xff")[1:]


def test_one_document_is_split_by_position(prepared, tmp_path):
    text = "".join(random.Random(0).choices("aé€😀 ", k=3000))
    (tmp_path / "one.txt").write_text(text, encoding="utf-8")
    corpus = prepared(tmp_path / "one.txt", "data.val_fraction=0.1")
    (train,), val = documents(corpus.train), bytes(held_out_of(corpus))
    assert train.decode() + val.decode() == text
    assert len(val) == pytest.approx(0.1 * len(text.encode()), abs=4)
    assert corpus.val_bytes == len(val) - val.index(b" ")  # the word that the split cut is not scored


@pytest.mark.parametrize("count", [2, 3, 200])
def test_a_folder_is_split_by_document_and_copies_stay_together(count, prepared, tmp_path):
    texts = [f"document {index} " * 40 for index in range(count)]
    for copy in ("a", "b/deep", ".git"):
        (tmp_path / "texts" / copy).mkdir(parents=True)
        for index, text in enumerate(texts):
            (tmp_path / "texts" / copy / f"{index}.TXT").write_text(text)
    corpus = prepared(tmp_path / "texts", "data.val_fraction=0.2", "data.val_bytes=1000000")
    train, val = documents(corpus.train), documents(held_out_of(corpus))
    assert sorted(train + val) == sorted(text.encode() for text in texts * 2)
    assert train
    assert val
    assert not set(train) & set(val)
    assert len(val) / 2 == pytest.approx(0.2 * count, abs=1.5)


def test_files_as_people_save_them_give_the_same_tokens(prepared, corpus, tmp_path):
    text = corpus.read_text(encoding="utf-8")
    forms = {
        "bom.txt": (text.encode("utf-8-sig"), "utf-8"),
        "crlf (1) é.TXT": (text.replace("\n", "\r\n").encode(), "utf-8"),
        "no final newline.txt": (text.rstrip("\n").encode(), "UTF8"),
        "notepad.txt": (text.encode("utf-16"), "utf-16"),
        "western.txt": (text.encode("cp1252"), "cp1252"),
    }
    for name, (content, encoding) in forms.items():
        (tmp_path / name).write_bytes(content)
        assert prepared(tmp_path / name, f"data.encoding={encoding}").hash == prepared(corpus).hash, name


def test_an_edited_file_and_a_cut_cache_are_noticed(prepared, tmp_path, out):
    path = tmp_path / "text.txt"
    path.write_text("first " * 999)
    first = prepared(path).hash
    path.write_text("other " * 999)
    other = prepared(path)
    assert other.hash != first
    expected = bytes(other.train[:])
    for cached in out.glob("cache/*/train.txt"):
        cached.write_bytes(b"cut")
    assert bytes(prepared(path).train[:]) == expected


def test_stdlib_leaves_out_tests_and_packages():
    files = Stdlib(val_fraction=0.05, val_bytes=1024, cache_dir="").files().train
    assert 8e6 < sum(file.stat().st_size for file in files) < 16e6
    assert "argparse.py" in {file.name for file in files}
    assert not {"test", "tests", "idle_test", "site-packages"} & {part for file in files for part in file.parts}


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000])
def test_shuffling_is_a_permutation(size):
    assert sorted(shuffled(index, size, _keys(3, 0)) for index in range(size)) == list(range(size))


def test_shuffling_leaves_no_order():
    order = np.array([shuffled(index, 5000, _keys(0, 0)) for index in range(5000)])
    other = np.array([shuffled(index, 5000, _keys(1, 0)) for index in range(5000)])
    correlations = np.corrcoef([order, other, np.arange(5000), np.roll(order, 1)])
    assert np.abs(np.triu(correlations, 1)).max() < 0.06  # four standard errors


def test_an_epoch_takes_each_token_once(prepared, corpus):
    from dataclasses import replace

    counting = replace(prepared(corpus), train=np.arange(8 * 5 * 12 + 4))
    batches = [training_batch(counting, 0, step, 5, 8) for step in range(1, 25)]
    assert all(np.array_equal(inputs + 1, targets) for inputs, targets in batches)
    epochs = [np.concatenate([inputs for inputs, _ in half]).flatten() for half in (batches[:12], batches[12:])]
    assert [len(set(epoch)) for epoch in epochs] == [480, 480]
    assert not np.array_equal(*epochs)
    assert np.array_equal(training_batch(counting, 0, 3, 5, 8)[0], batches[2][0])
    assert not np.array_equal(training_batch(counting, 1, 3, 5, 8)[0], batches[2][0])
