"""A source and a tokenizer, made into tokens to train on and a fixed set to score."""

from dataclasses import dataclass

import numpy as np

from ablate.data.sources import Source
from ablate.data.text import split_text
from ablate.data.tokenizers import Codec, Tokenizer
from ablate.errors import UsageError
from ablate.spec import digest


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    codec: Codec
    train: np.ndarray
    val: np.ndarray
    val_bytes: int  # the true UTF-8 size of the scored text
    val_hash: str  # of the scored text, whatever the tokenizer
    hash: str
    documents: int
    bytes: int

    @property
    def val_tokens(self) -> int:
        return int((self.val[1:] != self.codec.separator).sum())

    def check_length(self, batch_size: int, seq_len: int) -> None:
        if len(self.train) <= batch_size * seq_len or not self.val_bytes:
            raise UsageError(
                f"{self.name} is too short: it gives {len(self.train):,} tokens to train on and "
                f"{self.val_bytes:,} bytes to score. One batch takes {batch_size * seq_len + 1:,} "
                f"(train.batch_size={batch_size} by train.seq_len={seq_len})."
            )


def prepare(source: Source, tokenizer: Tokenizer) -> Corpus:
    text = split_text(source)
    codec = tokenizer.build(text)
    passages = text.validation(source.val_bytes)
    val_hash = digest(passages)[:16]
    return Corpus(
        name=source.name,
        codec=codec,
        train=codec.training_tokens(text),
        val=codec.encode(passages),
        val_bytes=sum(len(passage.encode()) for passage in passages),
        val_hash=val_hash,
        hash=digest(text.meta.hash, codec.hash, val_hash)[:16],
        documents=text.meta.documents,
        bytes=text.meta.bytes,
    )
