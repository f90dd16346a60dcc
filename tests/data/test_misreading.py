"""A file gives the text that its maker meant, or a message that says why not."""

import bz2
import gzip
import json
import random

import numpy as np
import pandas as pd
import pytest
from support import held_out_of, job_for

from ablate.errors import UsageError

DOCUMENTS = [
    *(f'Row {index}: "café", a;b\tc|d.\n\nIts last line' for index in range(60)),
    *("NA", "007", " spaces ", "long " * 30_000),
]
TABLE = pd.DataFrame({"id": range(len(DOCUMENTS)), "text": DOCUMENTS})
RECORDS = [{"text": text} for text in DOCUMENTS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def job_with(out, tmp_path):
    """In the overrides, @ stands for the test's folder."""
    return lambda line: job_for("size=micro", f"output_dir={out}", *line.replace("@", f"{tmp_path}/").split())


def sentences(seed, count=400):
    rng = random.Random(seed)
    return [" ".join(f"é{rng.randrange(10**4)}" for _ in range(8)) for _ in range(count)]


def documents_of(corpus):
    return [text.decode() for text in bytes(corpus.train[:]).split(b"\xff")[1:]]


FORMS = {
    "plain.csv": TABLE.to_csv(index=False).encode(),
    "EXCEL.CSV": TABLE.to_csv(index=False, sep=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "hinted.csv": ("sep=;\n" + TABLE.to_csv(sep=";")).encode(),
    "one_column.csv": TABLE[["text"]].to_csv(index=False).encode(),
    "untidy.csv": ("\n" + TABLE.to_csv() + ",,\n\n").encode(),
    "tabs.tsv.gz": gzip.compress(TABLE.to_csv(index=False, sep="\t").encode()),
    "packed.csv.bz2": bz2.compress(TABLE.to_csv(index=False, quoting=1).encode()),
    "lines.ndjson.gz": gzip.compress(JSON_LINES.encode()),
    "lines.json": JSON_LINES.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "columns.pq": TABLE.to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_records_are_refused_as_text_and_read_by_following_the_advice(name, job_with, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    (tmp_path / "plain.txt").write_text("Some text.")
    for paths in (f"data.path=@{name}", f"data.path=@plain.txt data.val_path=@{name}"):
        with pytest.raises(UsageError, match=r"as plain text\. Use data=") as refusal:
            job_with(f"data=text {paths}")
    source = str(refusal.value).partition("Use ")[2].partition(",")[0]
    corpus = job_with(f"{source} data.path=@{name} data.val_bytes=999999").corpus
    held_out = [text.decode() for text in bytes(held_out_of(corpus)).split(b"\xff")[1:]]
    assert sorted(documents_of(corpus) + held_out) == sorted(DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "content", "source", "message"),
    [
        ("a.csv", "id,body\n1,a\n", "csv", "no column 'text'.*'id', 'body'.*data.field"),
        ("a.csv", "text,text\na,b\n", "csv", "more than one column"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "csv", "line 4.*it has 3, and the header has 2"),
        ("a.csv", "text,id\na,1\nb\n", "csv", "line 3.*it has 1"),
        ("a.csv", 'id,text\n1,a\n2,"cut\n3,short\n', "csv", "line 3 has a quoted value that is not closed"),
        ("a.tsv", 'id\ttext\n1\t"No," she said\n', "csv", "line 2.*data.quoting=false"),
        ("a.csv", "t\0e\0x\0t\0", "csv", "data.encoding"),
        ("a.csv", "", "csv", "empty"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "jsonl", "line 3 is not JSON"),
        ("a.json", '[{"text": "a"}, {"body": "b"}]', "jsonl", "record 2 has no field"),
        ("part-00000", JSON_LINES, "text", "data=jsonl"),
        ("a.txt", "To be or not" * 999, "tokens data.vocab_size=50257", "holds text, and not token ids"),
        ("a.bin.gz", "any", "tokens", "is compressed"),
        ("a.csv.zip", "PK", "text", "Unpack it"),
    ],
    ids=lambda value: value[:12],
)
def test_a_malformed_file_is_refused_by_its_cause(name, content, source, message, job_with, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        job_with(f"data={source} data.path=@{name}")


def test_a_tsv_that_does_not_quote_keeps_its_quotes(job_with, tmp_path):
    texts = [f'"No," she said: "{line}' for line in sentences(0)]
    (tmp_path / "a.tsv").write_text("text\tid\n" + "".join(f"{text}\t1\n" for text in texts), encoding="utf-8")
    (tmp_path / "val.tsv").write_text("text\nHeld out.")
    corpus = job_with("data=csv data.path=@a.tsv data.val_path=@val.tsv data.quoting=false").corpus
    assert documents_of(corpus) == texts


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_file_in_another_encoding_than_the_corpus_is_never_garbled(encoding, job_with, tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(sentences(0)), encoding=encoding)
    (tmp_path / "clean.txt").write_text("\n".join(sentences(0)), encoding="utf-8")
    (tmp_path / "same.txt").write_text("Un café.", encoding=encoding)
    (tmp_path / "utf8.txt").write_text("Un café.", encoding="utf-8")
    (tmp_path / "ascii.txt").write_text("A coffee")
    data = f"data=text data.path=@train.txt data.encoding={encoding}"
    val_sets = job_with(f"{data} val_sets.a=@same.txt val_sets.b=@utf8.txt val_sets.c=@ascii.txt").val_sets
    assert [bytes(val_set.held_out.ids[1:]).decode() for val_set in val_sets] == ["Un café.", "Un café.", "A coffee"]
    for overrides in ("data.val_path=@utf8.txt", "data.path=@*t*.txt"):
        with pytest.raises(UsageError, match=r"utf8\.txt is UTF-8"):
            job_with(f"{data} {overrides}")
    with pytest.raises(UsageError, match=r"val_sets\.a: .*same\.txt .*not utf-8.*Save it as UTF-8"):
        job_with("data=text data.path=@clean.txt val_sets.a=@same.txt")


def test_a_validation_set_of_several_formats_is_refused(job_with, tmp_path, corpus):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "README.md").write_text("About these.")
    (tmp_path / "set" / "rows.csv").write_text("text\nA row.")
    with pytest.raises(UsageError, match="different formats"):
        job_with(f"data=text data.path={corpus} val_sets.a=@set")
    (val_set,) = job_with(f"data=text data.path={corpus} val_sets.a=@set/rows.csv").val_sets
    assert bytes(val_set.held_out.ids) == b"\xffA row."


@pytest.mark.parametrize("key", ["val_sets.a", "data.val_path"])
def test_a_copy_of_the_training_text_is_no_validation_text(key, job_with, tmp_path):
    trained = sentences(0)
    (tmp_path / "train.txt").write_text("\n".join(trained), encoding="utf-8")
    overrides = f"data=text data.path=@train.txt {key}=@val.txt"
    for lines in (trained, trained[100:150], ["A title", *trained], trained[:80] + sentences(1, 20)):
        (tmp_path / "val.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
        with pytest.raises(UsageError, match="is a copy of"):
            job_with(overrides)
    (tmp_path / "val.txt").write_text("\n".join(trained[:20] + sentences(1, 80)), encoding="utf-8")
    job_with(overrides)


@pytest.mark.parametrize("tokenizer", ["tokenizer=bytes", "tokenizer=bpe tokenizer.vocab_size=300"])
def test_short_rows_that_were_drawn_from_the_training_text_are_a_copy(tokenizer, job_with, tmp_path):
    pd.DataFrame({"text": sentences(0)}).to_parquet(tmp_path / "train.parquet")
    pd.DataFrame({"text": sentences(0)}).sample(50, random_state=0).to_csv(tmp_path / "drawn.csv")
    pd.DataFrame({"text": sentences(1)}).to_csv(tmp_path / "fresh.csv")
    data = f"data=parquet data.path=@train.parquet {tokenizer}"
    job_with(f"{data} val_sets.a=@fresh.csv")
    with pytest.raises(UsageError, match="is a copy of"):
        job_with(f"{data} val_sets.a=@drawn.csv")


def test_tokens_that_are_trained_on_are_no_validation_tokens(job_with, tmp_path):
    (tmp_path / "ids").mkdir()
    ids = np.random.default_rng(0).integers(999, size=70_000).astype("<u2")
    ids.tofile(tmp_path / "ids" / "train.bin")
    np.save(tmp_path / "excerpt.npy", ids[5001:6000].astype("<i8"))
    data = "data=tokens data.path=@ids data.vocab_size=999"
    with pytest.raises(UsageError, match=r"excerpt\.npy is a copy of"):
        job_with(f"{data} data.val_path=@excerpt.npy")
    ids.tofile(tmp_path / "ids" / "val.bin")
    with pytest.raises(UsageError, match=r"val\.bin is a copy of .*train\.bin"):
        job_with(data)


def test_documents_are_masked_only_in_tokens_that_have_a_separator(job_with, tmp_path):
    ids = np.random.default_rng(0).integers(255, size=6000).astype("<u2")
    ids.tofile(tmp_path / "without.bin")
    ids[3000] = 255
    ids.tofile(tmp_path / "with.bin")
    job_with("data=tokens data.path=@without.bin")
    job_with("data=tokens data.path=@with.bin model.mask_documents=true")
    with pytest.raises(UsageError, match="would mask nothing: the separator, token 255"):
        job_with("data=tokens data.path=@without.bin model.mask_documents=true")
