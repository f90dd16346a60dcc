"""A corpus that is known by its settings and holds nothing, for planning without the text."""

import os
from pathlib import Path

import numpy as np

from ablate.data.codecs import ByteCodec, Tokenizer
from ablate.data.corpus import Corpus
from ablate.data.held_out import HeldOut
from ablate.data.sources import Source
from ablate.data.tokens import Shard, Tokens
from ablate.data.validation import Validation
from ablate.spec import digest

_VALIDATION = Validation(HeldOut(np.broadcast_to(np.uint8(0), 2**40), False, None, amount=1024), ByteCodec())


def stand_in(source: Source, tokenizer: Tokenizer, vocab_size: int, tokens: int) -> Corpus:
    """`tokens` is how many it seems to have for training. Its hashes are those of no real text."""
    text_hash = digest({key: value for key, value in source.dump().items() if key not in ("cache_dir", "max_epochs")})
    tokenizer_hash = digest(tokenizer.dump())
    return Corpus(
        label=source.label,
        codec=ByteCodec(),
        vocab_size=vocab_size,
        train=Tokens([Shard(Path(os.devnull), np.dtype("uint8"), 0, tokens)], vocab_size),
        validation=_VALIDATION,
        val_hash=text_hash,
        tokenizer_hash=tokenizer_hash,
        hash=digest(text_hash, tokenizer_hash),
        documents=None,
        bytes=None,
        tokens=0,
        is_stand_in=True,
    )
