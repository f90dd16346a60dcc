"""Preparing and loading data: python benchmarks/data.py [MEGABYTES]

The text is the standard library's, repeated with a number in front of each copy, as JSON Lines.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import timed
from support import job_for, trainer_for
from tokenizers import Tokenizer

from ablate.data.batches import training_batch
from ablate.data.sources import Stdlib

LARGE = int(sys.argv[1]) if sys.argv[1:] else 1000


def documents(megabytes: int) -> Iterator[str]:
    source = "".join(file.read_text() for file in Stdlib(val_bytes=1024, cache_dir="").files().train)
    starts = (index * 5000 % (len(source) - 5000) for index in range(megabytes * 200))
    return (f"{index} {source[start : start + 5000]}" for index, start in enumerate(starts))


with tempfile.TemporaryDirectory() as name:
    home = Path(name)
    for megabytes in (LARGE // 10, LARGE):
        with (home / "text.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes))
        seconds, gib = timed("prepare", "data=jsonl", f"data.path={file.name}", "tokenizer=gpt2", f"output_dir={home}")
        print(f"prepare {megabytes} MB: {seconds:.1f} s, {gib:.2f} GiB", flush=True)

    texts, tokenizer = list(documents(LARGE // 10)), Tokenizer.from_pretrained("openai-community/gpt2")
    for call in (tokenizer.encode_batch, tokenizer.encode_batch_fast):
        began = time.perf_counter()
        for start in range(0, len(texts), 1000):
            call(texts[start : start + 1000])
        print(f"bare {call.__name__} on {LARGE // 10} MB: {time.perf_counter() - began:.1f} s", flush=True)

    with (home / "train.bin").open("wb") as sparse:
        sparse.truncate(2 * 10**10)
    tokens = ["data=tokens", f"data.path={sparse.name}", "data.vocab_size=50257", "size=124m", f"output_dir={home}"]
    for when in ("with the search for near copies", "once that is cached"):
        began = time.perf_counter()
        training_batch(job_for(*tokens).corpus, 0, 1, 512, 1024)
        print(f"first batch of 512 x 1,024 from 10 billion tokens, {when}: {time.perf_counter() - began:.2f} s")

    trainer = trainer_for(f"output_dir={home}", "train.steps=20")
    step = min(2048 / row["perf/tokens_per_s"] for row in trainer.steps(1))
    began = time.perf_counter()
    for index in range(1, 201):
        training_batch(trainer.corpus, 0, index, 16, 128)
    print(f"loading at size=tiny: {(time.perf_counter() - began) / 200 / step:.2%} of a step")
